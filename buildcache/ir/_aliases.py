"""Which values share memory, and which outputs may overwrite an input."""

# ONNX operators whose output is their first input's bytes under another shape.
VIEW_OPS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
