"""How each of ONNX's operators is lowered to the graph's."""
