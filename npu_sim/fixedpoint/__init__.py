"""The arithmetic of the datapath: accumulators, rounding rules, tables and packing."""
