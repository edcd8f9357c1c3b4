"""ONNX: float, QDQ and QOperator models in; any graph that ONNX can express out."""
