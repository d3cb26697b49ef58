"""The manual's examples: `python` blocks, and the `$ ` lines of `console` blocks."""

import re

from tests.support.models import mlp, save

_BLOCK = re.compile(r"^```(python|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)", re.MULTILINE)
_PROGRAM = """
import numpy, onnxruntime
print(onnxruntime.InferenceSession("model.onnx").run(None, {"x": numpy.ones((1, 16), "float32")}))
"""


def examples_of(page):
    """The language and the text of each, in order."""
    return [
        (language, text)
        for language, block in _BLOCK.findall(page.read_text())
        for text in ([block] if language == "python" else _COMMAND.findall(block))
    ]


def write_inputs(folder):
    save(mlp(), folder / "model.onnx")
    save(mlp(seed=1), folder / "tuned.onnx")
    (folder / "serve.py").write_text(_PROGRAM)
