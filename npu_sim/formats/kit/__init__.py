"""Layers that several formats share, written in the graph's operators."""
