"""How each of the graph's operators is written in ONNX's."""
