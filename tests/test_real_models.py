"""MiniLM and Piper, straight from Hugging Face's cache, held to plain onnxruntime's outputs."""

import os
import shutil

import pytest

from tests.support.models import (
    JOHN,
    LJSPEECH,
    MINILM,
    QUANTISED,
    assert_same,
    check,
    download,
    phonemes,
    reference,
    tokens,
)
from tests.support.processes import in_new_process

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "feeds"),
    [(MINILM, tokens()), (QUANTISED, tokens()), (LJSPEECH, phonemes())],
    ids=["minilm", "quantised", "piper"],
)
def test_a_model_hits_in_a_new_process_and_loads_with_no_source(model, feeds, cache, tmp_path):
    source = shutil.copy(download(model), tmp_path)
    expected = reference(source, feeds)
    check(download(model), feeds, "built", key="org/model:v2", tolerance=0)

    hit = in_new_process(source, feeds)
    assert (hit.outcome, hit.kernels_compiled, hit.warnings) == ("hit", 0, [])
    assert not {"sqlalchemy", "alembic", "onnx", "onnx_ir"} & set(hit.modules)
    assert_same(hit.outputs, expected, 0)

    os.remove(source)
    moved = cache.rename(tmp_path / "moved elsewhere")
    loaded = in_new_process(None, feeds, key="org/model:v2", session={"cache_dir": moved})
    assert (loaded.outcome, loaded.kernels_compiled) == ("hit", 0)
    assert_same(loaded.outputs, expected, 0)


def test_a_second_voice_only_relinks(compiles):
    check(download(LJSPEECH), phonemes(), "built", weights="bound", tolerance=1e-4)
    compiles.clear()
    john = check(download(JOHN), phonemes(), "relinked", weights="bound", tolerance=1e-4)
    assert (john.report.kernels_compiled, compiles) == (0, [])


def test_quantised_minilm_is_right_when_bound():
    for outcome in ("built", "hit"):
        check(download(QUANTISED), tokens(), outcome, weights="bound")


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "iree"])
def test_minilm_runs_on_each_engine_cold_and_from_a_hit(engine):
    source, feeds = download(MINILM), tokens()
    options = {"session": {"engine": engine}, "shapes": {"input_ids": (1, 128)}}
    check(source, feeds, "built", tolerance=1e-4, **options)
    hit = in_new_process(source, feeds, **options)
    assert (hit.outcome, hit.kernels_compiled) == ("hit", 0)
    assert_same(hit.outputs, reference(source, feeds), 1e-4)
