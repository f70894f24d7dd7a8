"""Exports for TF Serving, LiteRT and ONNX Runtime."""
