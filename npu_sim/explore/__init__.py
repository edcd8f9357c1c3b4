"""Studies that call the emulator many times: advice, sweeps, and fitting a target to measurements."""
