"""Energy and area: what a program does and what a target holds, multiplied by the target's coefficients."""
