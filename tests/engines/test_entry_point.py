"""The manual's engine, installed as another package would install it."""

import re
from pathlib import Path

import pytest

from tests.support.models import assert_same, mlp, random, reference, save
from tests.support.processes import in_new_process

PAGE = Path(__file__).parents[2] / "docs" / "engines.md"


@pytest.mark.slow
def test_an_engine_from_another_package_builds_hits_and_relinks(tmp_path):
    source = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[-1]
    assert source.count("\n") < 60
    metadata = tmp_path / "site" / "my_package-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata.parent / "my_package.py").write_text(source)
    (metadata / "METADATA").write_text("Name: my-package\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[buildcache.engines]\nreference = my_package:Reference\n"
    )
    feeds = {"x": random(3, 16)}
    how = {"session": {"engine": "reference"}, "env": {"PYTHONPATH": str(metadata.parent)}}
    for seed, outcome, compiled in ((0, "built", 1), (0, "hit", 0), (1, "relinked", 0)):
        path = save(mlp(seed), tmp_path / "model.onnx")
        result = in_new_process(path, feeds, **how)
        assert (result.outcome, result.kernels_compiled) == (outcome, compiled)
        assert_same(result.outputs, reference(path, feeds))
