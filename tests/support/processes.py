"""Builds and runs a model in a new process."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_PROGRAM = """
import json, sys, warnings
import buildcache

job = json.loads(sys.argv[1])
exec(job["prelude"])
with warnings.catch_warnings(record=True) as caught, buildcache.Session(**job["session"]) as s:
    warnings.simplefilter("always", buildcache.BuildCacheWarning)
    model = s.build(job["source"], **job["options"]) if job["source"] else s.load(job["key"])
    import numpy as np
    runs = [model.run(dict(np.load(path))) for path in job["feeds"]]
print(json.dumps({
    **vars(model.report),
    "runs": [{n: [v.dtype.str, v.shape, v.tobytes().hex()] for n, v in r.items()} for r in runs],
    "warnings": [str(w.message) for w in caught if w.category is buildcache.BuildCacheWarning],
    "modules": sorted({name.partition(".")[0] for name in sys.modules}),
}))
"""


def start(source, feeds, folder, *, session=None, prelude="", env=None, **options):
    """`feeds` is one dict of inputs, or a list of them. With no source, `key` is loaded."""
    paths = []
    for index, one in enumerate(feeds if isinstance(feeds, list) else [feeds]):
        paths.append(Path(folder) / f"feeds{index}.npz")
        if not paths[-1].exists():
            np.savez(paths[-1], **one)
    job = {"source": source, "feeds": paths, "session": session or {}, "prelude": prelude}
    job |= {"options": options, "key": options.get("key")}
    return subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, json.dumps(job, default=os.fspath)],
        env={**os.environ, **(env or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def answer_of(process, timeout):
    """The JSON object that a process prints last."""
    try:
        printed, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return SimpleNamespace(**json.loads(printed.splitlines()[-1]))


def finish(process):
    result = answer_of(process, timeout=500)
    result.runs = [
        {
            name: np.frombuffer(bytes.fromhex(data), dtype).reshape(shape)
            for name, (dtype, shape, data) in run.items()
        }
        for run in result.runs
    ]
    result.outputs = result.runs[0] if result.runs else None
    return result


def in_new_process(source, feeds, **options):
    with tempfile.TemporaryDirectory() as folder:
        return finish(start(source, feeds, folder, **options))
