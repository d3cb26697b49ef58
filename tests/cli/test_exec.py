"""What `exec` does as a process: its streams, its status and its signals."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.command_line import PROGRAM, answer, invoke, process
from tests.support.models import mlp, random, reference, save

NOISY = ("--output", "o", "--", "sh", "-c", "echo '[red]out'; echo err >&2; date +%N >o")


def test_a_hit_replays_both_streams_and_json_has_standard_output_to_itself():
    first = process("exec", *NOISY)
    written = Path("o").read_text()
    os.remove("o")
    second = process("exec", *NOISY)
    assert (first.stdout, first.stderr) == (second.stdout, second.stderr) == ("[red]out\n", "err\n")
    assert Path("o").read_text() == written
    third = invoke("exec", "--json", *NOISY)
    assert (json.loads(third.stdout)["outcome"], third.stderr) == ("hit", "[red]out\nerr\n")


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -9 $$", 137)])
def test_the_status_is_the_commands(script, status):
    assert answer("exec", "--", "sh", "-c", script, status=status)["returncode"] == status
    assert answer("list")["entries"] == []


def test_one_flag_takes_several_paths_and_flags_after_the_dashes_are_the_commands():
    words = ("--input", "model.onnx", "in.npz", "--env", "A", "B", "--", "echo", "--json", "--")
    assert invoke("exec", *words).stdout == "--json --\n"
    Path("in.npz").write_bytes(b"other")
    assert answer("exec", *words)["reasons"] == ["inputs: in.npz changed"]


def test_what_comes_through_a_pipe_reaches_the_command_and_is_not_cached():
    done = process("exec", "--", "cat", "-", input="piped")
    assert done.stdout == "piped" and "warning: the command is not cached" in done.stderr
    script = ["bash", "-c", '"$@" exec -- cat <(echo substituted)', "bash", *PROGRAM]
    assert subprocess.run(script, capture_output=True, text=True).stdout == "substituted\n"
    assert answer("list")["entries"] == []


def test_a_signal_ends_the_command_and_puts_the_old_output_back(work):
    Path("o").write_text("old")
    before = sorted(work.iterdir())
    words = ("exec", "--output", "o", "--", "sh", "-c", "echo $$; exec sleep 60")
    with subprocess.Popen([*PROGRAM, *words], stdout=subprocess.PIPE) as run:
        child = int(run.stdout.readline())
        run.terminate()
    assert run.returncode == 128 + signal.SIGTERM and sorted(work.iterdir()) == before
    assert Path("o").read_text() == "old"
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


@pytest.mark.slow
def test_iree_compile_is_cached_and_its_restored_module_runs(monkeypatch):
    import iree.runtime

    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    flags = "--iree-hal-target-device=local --iree-hal-local-target-device-backends=llvm-cpu"
    flags += " --iree-llvmcpu-target-cpu=generic"
    steps = (
        "--output m.mlir -- iree-import-onnx m.onnx -o m.mlir",
        f"--output m.vmfb -- iree-compile m.mlir {flags} -o m.vmfb",
    )
    x = random(2, 16)
    for seed, outcome in ((0, "built"), (1, "built"), (0, "hit")):
        model = mlp(seed, layers=1, batch=2)
        save(model, Path("m.onnx"))
        assert [answer("exec", *step.split())["outcome"] for step in steps] == [outcome] * 2
        module = iree.runtime.load_vm_flatbuffer(Path("m.vmfb").read_bytes(), driver="local-sync")
        np.testing.assert_allclose(
            module.mlp(x).to_host(), reference(model, {"x": x})["y"], atol=1e-5
        )
    Path("m.mlir").write_text("not MLIR")
    assert "error" in invoke("exec", *steps[1].split(), status=1).stderr
    assert len(answer("list")["entries"]) == 4
