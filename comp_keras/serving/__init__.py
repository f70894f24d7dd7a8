"""Exports for TF Serving, LiteRT and ONNX Runtime.

Start at `export.py`, which calls `saved_model.py` or `single_file.py` to write an export.
Both have `checking.py` compare it with the Keras model.
"""
