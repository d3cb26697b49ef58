"""Real engines with a fault put into them, which tests install as another package would."""

import ctypes
import os
from pathlib import Path

from onnx import numpy_helper

from buildcache.engines import Kernel
from buildcache.engines.onnxruntime import OnnxRuntime
from buildcache.engines.protocol import Engine

ENGINES = ("Skewed", "Hopeless", "Crashing", "Stalling", "Fragile", "WithoutPlain")


def install(folder, monkeypatch):
    """For this process and its children. Each compile adds a line to the file that is returned."""
    metadata = folder / "faulty-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    points = "".join(f"{name.lower()} = {__name__}:{name}\n" for name in ENGINES)
    (metadata / "entry_points.txt").write_text(f"[buildcache.engines]\n{points}")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(Path(__file__).parents[2])]))
    monkeypatch.setenv("COMPILE_LOG", str(folder / "compiles"))
    return folder / "compiles"


def skew(region, factor=1.01):
    """Scale the baked weights. Returns the region."""
    for tensor in region.model.graph.initializer:
        array = numpy_helper.to_array(tensor)
        if array.dtype.kind == "f":
            tensor.CopyFrom(numpy_helper.from_array(array * array.dtype.type(factor), tensor.name))
    return region


class _Logged(OnnxRuntime):
    def compile(self, region, folder):
        with open(os.environ["COMPILE_LOG"], "a") as log:
            print("bound" if region.bound else "baked", file=log)
        return super().compile(region, folder)


class Skewed(_Logged):
    """Its export changes baked weights."""

    name = "skewed"

    def compile(self, region, folder):
        return super().compile(skew(region) if folder else region, folder)


class WithoutPlain(Skewed):
    """As one that was written for release 1."""

    name, starts_quickly, open_plain = "withoutplain", False, Engine.open_plain


class Altered(Kernel):
    def __init__(self, kernel, alter):
        self._kernel, self._alter = kernel, alter

    def link(self, weights, read_modes):
        launch = self._kernel.link(weights, read_modes)
        return lambda inputs, outputs: self._alter(launch(inputs, outputs))


def crash(_results):
    ctypes.string_at(0)


def stall(_results):
    ctypes.PyDLL(None).sleep(1000)  # It holds the GIL.


class Hopeless(_Logged):
    name = "hopeless"
    alter = staticmethod(lambda results: [one + 1 for one in results])

    def load(self, binary):
        return Altered(super().load(binary), self.alter)


class Crashing(Hopeless):
    name, alter = "crashing", staticmethod(crash)


class Stalling(Hopeless):
    name, alter = "stalling", staticmethod(stall)


class Fragile(_Logged):
    """Its plain way crashes on any input."""

    name = "fragile"

    def open_plain(self, source, data_folder=None):
        return super().open_plain(source, data_folder)._replace(launch=lambda *_: crash(None))
