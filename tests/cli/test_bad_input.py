"""Each mistake gets one line that names its cause, the right status, and an unchanged store."""

import os
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.support.command_line import answer, printed, process, refusal
from tests.support.models import mlp, parse, random, save

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture(autouse=True)
def store_is_unchanged(work):
    def contents():
        stats = answer("stats")
        return answer("list"), [stats[name] for name in ("kernels", "hits", "faults")]

    printed("save", "model.onnx", "--key", "kept")
    before = contents()
    yield
    assert contents() == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "not found"),
        (b"", "is empty"),
        (mlp().SerializeToString()[:500], "truncated"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (LFS, "Git LFS"),
    ],
    ids=["missing", "empty", "truncated", "html", "lfs"],
)
def test_a_file_that_is_no_model(content, cause):
    if content is not None:
        Path("bad.onnx").write_bytes(content)
    for command in ("run", "save", "explain", "graph"):
        line = refusal(1, command, "bad.onnx")
        assert cause in line and "bad.onnx" in line


def test_external_data_that_is_missing_or_outside_the_folder():
    path = save(mlp(seed=2), Path("sub/ext.onnx"), external=True)
    os.rename("sub/ext.data", "e.dat")
    assert "external data not found" in refusal(1, "run", path)
    path.write_bytes(path.read_bytes().replace(b"ext.data", b"../e.dat"))
    assert "outside the model's folder" in refusal(1, "run", path)


def test_an_unsupported_operator_is_one_line_even_from_a_real_process():
    save(parse("g (float[2] x) => (float[2] y) { y = Frobnicate(x) }"), Path("odd.onnx"))
    [line] = process("run", "odd.onnx", status=1).stderr.splitlines()
    assert "Frobnicate" in line


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"z": random(1, 16)}, "has 'z', and the model has no such input: it takes x"),
        ({}, "lacks the model's input 'x'"),
        ({"x": np.zeros((1, 16))}, "must be float32[batch, 16], and in.npz has float64[1, 16]"),
        ({"x": random(1, 15)}, "has float32[1, 15]"),
        ({"x": random(16)}, "has float32[16]"),
        ({"x": np.array([{}])}, "not an .npz file of plain arrays"),
    ],
)
def test_wrong_inputs_stop_a_miss_a_hit_and_a_load(inputs, cause):
    np.savez("in.npz", **inputs)
    for words in ("run tuned.onnx --key kept", "run model.onnx --key other", "load kept"):
        assert cause in refusal(1, *words.split(), "--input", "in.npz", "--output", "out.npz")
    assert not os.path.exists("out.npz")


def test_a_damaged_file_of_inputs():
    whole = Path("in.npz").read_bytes()
    for content in (b"", whole[:200], whole[:100] + b"?" + whole[101:], whole[:250] + whole[251:]):
        Path("bad.npz").write_bytes(content)
        assert "bad.npz" in refusal(1, "run", "tuned.onnx", "--input", "bad.npz")


MISTAKES = """
3 | load absent                                | 'absent' is not in the cache
3 | load absent --to x                         | 'absent' is not in the cache
3 | show absent                                | no graph key or fingerprint 'absent'
3 | graph absent                               | no graph key or fingerprint 'absent'
3 | remove kept absent                         | 'absent'
3 | unpin kept absent                          | 'absent'
3 | export absent --output x                   | 'absent'
2 | run tuned.onnx --engine tvm                | unknown engine 'tvm'
2 | run tuned.onnx --cache-dir model.onnx      | model.onnx is a file
2 | list --cache-dir model.onnx/below          | model.onnx is a file
2 | run tuned.onnx --key ''                    | key
2 | run tuned.onnx --weights frozen            | baked, bound
2 | run tuned.onnx --shapes 1x16               | like ids=1x128
2 | run tuned.onnx --shapes x=1x16,x=2x16      | twice
2 | run tuned.onnx --shapes x=1xN              | like ids=1x128
2 | run tuned.onnx --engine-option fast        | NAME=VALUE
2 | run tuned.onnx --engine-option fast=1      | no option 'fast'
2 | run tuned.onnx --max-size big              | not a size
2 | run tuned.onnx --output .                  | must name a file
1 | run tuned.onnx --output no/out.npz         | there is no folder no
1 | run tuned.onnx --input absent.npz          | No such file
1 | run tuned.onnx --pack model.onnx           | cannot read the pack
2 | run                                        | MODEL is missing
2 | run tuned.onnx --wieghts bound             | --weights
2 | rnu                                        | Did you mean 'run'
2 | save                                       | either a MODEL or --file
2 | save tuned.onnx --file in.npz --key k      | either a MODEL or --file
2 | save --file in.npz                         | needs a --key
2 | save --file in.npz --key k --shapes x=1    | no build option
1 | save --file absent --key k                 | No such file
2 | load kept --to x                           | holds a model
2 | load kept --to x --input in.npz            | takes no --input
2 | load kept --output x                       | needs --input
2 | load kept --force                          | needs --to
2 | exec true                                  | must follow --
2 | exec --output x true                       | COMMAND... is missing
1 | exec -- no-such-compiler                   | no such program
1 | exec --input absent -- true                | No such file
2 | graph kept --gear 2                        | no gear 2
2 | graph kept --gear two                      | takes a number
2 | graph kept --output g.png                  | .dot or .svg
2 | graph kept --dot --output g.dot            | either
2 | prune --older-than 30                      | not an age
2 | export kept                                | --output is missing
2 | push                                       | there is no remote
1 | import model.onnx                          | cannot read the bundle
1 | import absent                              | No such file
1 | import .                                   | no .idx file
"""


def test_mistakes_in_names_and_flags(work):
    before = sorted(work.iterdir())
    for row in MISTAKES.strip().splitlines():
        status, words, cause = (field.strip() for field in row.split("|"))
        assert cause in refusal(int(status), *shlex.split(words))
    assert sorted(work.iterdir()) == before


def test_with_json_an_error_is_a_document_too():
    assert answer("load", "absent", status=3) == {"error": "the key 'absent' is not in the cache"}
    assert "--nope" in answer("list", "--nope", status=2)["error"]
