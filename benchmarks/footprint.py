"""Memory: of workers that share a model, and of saving and restoring a large file."""

import filecmp
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measure import Bench, python, run
from benchmarks.workloads import Workload, real

# A child's peak starts from its parent's size, so a small parent stands between.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def workers(bench: Bench) -> None:
    def total(work: Workload, *how: object) -> float:
        with ExitStack() as live:
            started = [live.enter_context(work.started(*how)) for _ in range(4)]
            return sum(psutil.Process(pid).memory_full_info().pss for pid, _ in started)

    for model in ("MiniLM", "Piper"):
        if bench.wants(title := f"Four {model} workers"):
            work, cache = real(model, bench.new_folder()), bench.new_folder()
            work.start_ours(cache, "built")
            sharing = bench.new_folder()
            work.start_ours(sharing, "built", engine_options={"share_prepacked": True})
            contenders = {
                "onnxruntime": partial(total, work, "onnxruntime", work.source),
                "buildcache": partial(total, work, "ours", work.source, cache, "hit"),
                "share_prepacked": partial(total, work, "ours", work.source, sharing, "hit"),
            }
            bench.report(title, bench.sample(contenders, 3), "MB")


def big_file(bench: Bench) -> None:
    source, restored = bench.folder / "model.bin", bench.folder / "restored.bin"
    random = np.random.default_rng(0)
    with source.open("wb") as file:
        for _ in range(100):
            file.write(random.standard_normal(6_250_000, np.float32).data)

    def peak(*arguments: object) -> list[float]:
        command = (Path(sys.executable).with_name("buildcache"), *arguments)
        return [float(run(python("-c", _PEAK, *command, "--cache-dir", bench.folder / "cache")))]

    samples = {
        "save --file": peak("save", "--file", source, "--key", "big"),
        "load --to": peak("load", "big", "--to", restored),
    }
    assert filecmp.cmp(source, restored, shallow=False)
    bench.report("Peak memory, 2.5 GB file", samples, "MB", {})
