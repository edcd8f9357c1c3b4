"""Cuts a layer into tiles that fit the SRAM, and writes the commands that pass them through it."""
