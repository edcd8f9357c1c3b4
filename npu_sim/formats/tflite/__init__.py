"""TensorFlow Lite files, lowered with the arithmetic of a chosen runtime."""
