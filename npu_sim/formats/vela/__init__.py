"""Vela's raw output: a command stream and its constants in a .npz file."""
