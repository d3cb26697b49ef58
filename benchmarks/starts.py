"""Whole processes, imports included, to their first output."""

import json
import os
import shutil
import statistics
import sys
from functools import partial
from pathlib import Path

from benchmarks.measure import Bench, Contender, python, run, seconds
from benchmarks.workloads import Workload, build_options, fine_tune, real
from tests.support import release1

# IREE cannot compile Piper.
RACES = [
    ("MiniLM", "onnxruntime"),
    ("Piper", "onnxruntime"),
    ("Kokoro", "onnxruntime"),
    ("MiniLM", "openvino"),
    ("Piper", "openvino"),
    ("MiniLM", "iree"),
]
COLD, HIT = "engine, cold", "hit"
FIRST, PACKED, BY_KEY = "first build", "hit, no unpacked files", "load by key"
HASHED, OLD_HIT = "hit, source hashed", "release 1's hit"


def own_caches(engine: str, work: Workload, folder: Path) -> dict[str, tuple[object, ...]]:
    """Fill each of an engine's own caches. Returns how to start from them, and cold."""
    if engine == "openvino":
        cached = (engine, work.source, folder / "openvino")
        work.start(*cached)
        return {COLD: (engine, work.source), "CACHE_DIR": cached}
    if engine == "iree":
        work.start("iree_cold", work.source, folder / "saved.vmfb")
        cold = ("iree_cold", work.source, folder / "cold.vmfb")
        return {COLD: cold, "saved module": (engine, folder / "saved.vmfb")}
    starts: dict[str, tuple[object, ...]] = {COLD: (engine, work.source)}
    for action, name in (("save", "optimised model"), ("prepack", "optimised, prepacked")):
        work.start(engine, work.source, action, folder / f"{action}.onnx")
        starts[name] = (engine, folder / f"{action}.onnx", "load")
    return starts


def race(bench: Bench) -> None:
    for model, engine in RACES:
        if bench.wants(title := f"{model} on {engine}"):
            _race(bench, title, real(model, bench.new_folder()), engine)


def _race(bench: Bench, title: str, work: Workload, engine: str) -> None:
    folder, options = bench.new_folder(), {**build_options(engine), "key": "model"}
    peers = own_caches(engine, work, folder)
    for cache in ("warm", "packed"):
        work.start_ours(folder / cache, "built", **options)

    hashing = options | {"session": {"engine": engine, "trust_file_times": False}}
    earlier = ("release1", release1.folder(), work.source, folder / "old")
    if engine == "onnxruntime":
        work.start(*earlier, "built")

    def without(doomed: str, cache: str, outcome: str) -> float:
        shutil.rmtree(folder / doomed, ignore_errors=True)
        return work.start_ours(folder / cache, outcome, **options)

    contenders: dict[str, Contender] = {
        **{name: partial(work.start, *how) for name, how in peers.items()},
        HIT: partial(work.start_ours, folder / "warm", "hit", **options),
        HASHED: partial(work.start_ours, folder / "warm", "hit", **hashing),
        **({OLD_HIT: partial(work.start, *earlier, "hit")} if engine == "onnxruntime" else {}),
        BY_KEY: partial(work.start, "ours", "-", folder / "warm", "hit", json.dumps(options)),
        PACKED: partial(without, "packed/unpacked", "packed", "hit"),
        FIRST: partial(without, "new", "new", "built"),
    }
    # Compiles write much, and the flush would fall on whichever short start came next.
    slow = {name: contenders.pop(name) for name in (COLD, FIRST)}
    os.sync()
    samples = bench.sample(contenders, 2 * bench.rounds + 1) | bench.sample(slow)
    best = min(peers.keys() - {COLD}, key=lambda name: statistics.median(samples[name]))
    against = dict.fromkeys((HIT, HASHED, OLD_HIT, BY_KEY), best) | {PACKED: HIT, FIRST: COLD}
    bench.report(title, samples, "ms", against)
    bench.chart(title, samples[COLD], samples[best], samples[HIT])
    shutil.rmtree(folder)


def relink(bench: Bench) -> None:
    """Other weights, in a cache that has seen only the first."""
    folder, options = bench.folder, build_options("iree")
    base = real("MiniLM", folder)
    tuned = Workload(fine_tune(base.source, folder / "tuned.onnx"), base.feeds, folder)
    base.start_ours(folder / "base", "built", **options)

    def start(outcome: str) -> float:
        shutil.rmtree(folder / "cache", ignore_errors=True)
        if outcome == "relinked":
            shutil.copytree(folder / "base", folder / "cache")
        return tuned.start_ours(folder / "cache", outcome, **options)

    contenders = {
        COLD: partial(tuned.start, "iree_cold", tuned.source, folder / "cold.vmfb"),
        FIRST: partial(start, "built"),
        "relink": partial(start, "relinked"),
    }
    bench.report("Fine-tuned MiniLM on iree", bench.sample(contenders), "ms")


def help_text(bench: Bench) -> None:
    empty = bench.folder / "empty.py"
    empty.write_text("import typer\n\ntyper.run(lambda: None)\n")
    commands = {
        "empty typer program": python(empty, "--help"),
        "buildcache": [Path(sys.executable).with_name("buildcache"), "--help"],
    }
    contenders = {name: partial(seconds, partial(run, one)) for name, one in commands.items()}
    bench.report("--help", bench.sample(contenders, 3 * bench.rounds), "ms")
