"""Dumps the stages of a build, when the environment asks for it."""

import itertools
import os
import re
import warnings
from pathlib import Path

from onnx_ir import Model

from buildcache.disk import replacing
from buildcache.errors import BuildCacheWarning, ModelError, UsageError
from buildcache.ir._files import save
from buildcache.ir._text import to_text

_SUFFIXES = {"binary": ".onnx", "text": ".textproto", "readable": ".txt"}
_numbers = itertools.count(1)


def dump_stage(model: Model, stage: str) -> None:
    """Write `<process id>_<number>_<stage>` into the folder `BUILDCACHE_DUMP`, if that is set.

    `BUILDCACHE_DUMP_STAGES` keeps the stages whose names contain one of its words.
    `BUILDCACHE_DUMP_FORMATS` chooses among binary, text and readable (default: binary, readable).
    `BUILDCACHE_DUMP_WEIGHTS=1` includes the weights.
    """
    folder = os.environ.get("BUILDCACHE_DUMP")
    if not folder:
        return
    stages = _words("BUILDCACHE_DUMP_STAGES")
    if stages and not any(word in stage for word in stages):
        return
    formats = _words("BUILDCACHE_DUMP_FORMATS") or ["binary", "readable"]
    for name in formats:
        if name not in _SUFFIXES:
            raise UsageError(f"BUILDCACHE_DUMP_FORMATS has {name!r}: use {', '.join(_SUFFIXES)}")
    weights = os.environ.get("BUILDCACHE_DUMP_WEIGHTS", "0") not in ("", "0")
    weights &= all(value.const_value is not None for value in model.graph.initializers.values())
    try:
        stem = _claim(Path(folder), re.sub(r"[^\w-]", "_", stage), _SUFFIXES[formats[0]])
        for name in formats:
            path = Path(folder, stem + _SUFFIXES[name])
            if name == "readable":
                with replacing(path) as file:
                    file.write(to_text(model).encode())
            else:
                save(model, path, weights=weights)
    except (OSError, ModelError) as error:
        warnings.warn(f"cannot dump stage {stage!r}: {error}", BuildCacheWarning, stacklevel=2)


def _claim(folder: Path, stage: str, suffix: str) -> str:
    """Process ids repeat between containers and over time, so a name is taken by creating it."""
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        stem = f"{os.getpid()}_{next(_numbers):05}_{stage}"
        try:
            (folder / (stem + suffix)).touch(exist_ok=False)
        except FileExistsError:
            continue
        return stem


def _words(variable: str) -> list[str]:
    return re.findall(r"[^,|\s]+", os.environ.get(variable, ""))
