"""Searches for the fastest sequence of stages that fits the SRAM."""
