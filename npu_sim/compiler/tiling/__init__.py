"""Tiling: the ways to cut tasks into tiles or stripes, and the SRAM buffers that each way needs."""
