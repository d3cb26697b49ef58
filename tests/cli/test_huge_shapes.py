"""Shapes that no machine has the memory for get one line."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from buildcache.cli.app import app
from tests.support.models import parse, save


@pytest.mark.parametrize("size", ["4000000000", "1000000000", "30000000", "9" * 19])
@pytest.mark.parametrize("words", [("run",), ("save", "--partition", "nodes")], ids=str)
def test_a_huge_shape_is_refused_in_one_line(words, size):
    model = parse("g (float[n,n] x) => (float[n,n] y) { a = Relu(x) y = Neg(a) }")
    result = CliRunner().invoke(
        app, [*words, str(save(model, Path("m.onnx"))), "--shapes", f"x={size}x{size}"]
    )
    assert result.exit_code in (1, 2) and isinstance(result.exception, SystemExit)
    [line] = result.stderr.splitlines()
    assert line.startswith("buildcache: error: ")
