"""Studies that call the emulator many times: advice, sweeps, and fitting a target to measurements.

Each figure of the advice is a second estimate with one change: a limit of our compiler lifted, a layer
planned alone without the channels that force padding, an external memory with twice the rate and half the
latency, more on-chip memory, or an engine twice as fast.
"""
