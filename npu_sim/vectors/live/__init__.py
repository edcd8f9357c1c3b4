"""The golden model inside a running simulation: a scoreboard for cocotb, and DPI-C for SystemVerilog."""
