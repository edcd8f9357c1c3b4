"""Test vectors for RTL: making them, and reading a testbench's dumps back.

Older manifests are still read. A recipe's `compiler` of null means `npu-sim`, unless the model is a
compiled one. If the recipe lacks `"parameters": "datapath"`, the files hold the model's multipliers, tables
and rounding, and a narrow multiplier is clipped where it needs a left shift; they are checked as such, and
the report says so.
"""
