"""ONNX models: their keys, how they are compiled, and how a stored one is linked."""
