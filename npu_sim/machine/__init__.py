"""The Program, the memories that it addresses, and the tiled executor."""
