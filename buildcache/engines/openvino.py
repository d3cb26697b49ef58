"""The OpenVINO engine. A kernel is a compiled model, exported."""

import functools
import importlib.machinery
import importlib.util
import io
import os
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildcache.engines.extras import require
from buildcache.engines.native import abandon, as_writable, map_copy_on_write, place_blob
from buildcache.engines.protocol import Binary, Engine, Kernel, Launch, ReadMode, Region
from buildcache.errors import EngineError, UsageError

_BINDINGS = "openvino._pyopenvino"
_PRECISION = "INFERENCE_PRECISION_HINT"
# Left alone, OpenVINO computes in bfloat16 and quantises activations wherever the CPU can.
_ACCURATE = {_PRECISION: "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
# An exported model would lack its weights, or come from a cache that verifies nothing.
_RESERVED = frozenset({"CACHE_DIR", "CACHE_MODE", "ENABLE_WEIGHTLESS", "WEIGHTS_PATH"})
_SOURCE_LOCATION = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+:")


class _Library:
    """OpenVINO's bindings, and the one Core that every kernel in the process shares."""

    def __init__(self) -> None:
        self.api = _import_bindings()
        self.core = self.api.Core()
        self.started_threads = False
        self.lost_threads = False
        os.register_at_fork(after_in_child=self._note_fork)

    def _note_fork(self) -> None:
        if self.started_threads:
            self.lost_threads = True
            abandon(self.core)


_library = functools.cache(_Library)


def _import_bindings() -> Any:
    """Import the native module alone: its package takes ten times as long, and sends telemetry."""
    package = None if "openvino" in sys.modules else importlib.util.find_spec("openvino")
    folders = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec(_BINDINGS, folders) if folders else None
    if spec is None or spec.loader is None:
        return require(_BINDINGS, "openvino")
    try:
        bindings = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(bindings)
    except ImportError:
        return require(_BINDINGS, "openvino")
    return bindings


class OpenVino(Engine):
    """The options are OpenVINO's properties by name, and `device` (by default "CPU")."""

    name = "openvino"
    # Each is one node to OpenVINO. An operator that it splits might read an input twice.
    in_place_ops = frozenset({"Abs", "Add", "Exp", "Mul", "Relu", "Sigmoid", "Sqrt", "Sub", "Tanh"})
    maps_external_data = True
    uses_ranges = True
    parallel_compiles = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._library = _library()
        given = dict(options)
        self._device = given.pop("device", "CPU")
        known = {
            name
            for name, access in self._device_property("SUPPORTED_PROPERTIES").items()
            if access != "RO" and name not in _RESERVED
        }
        for name in given:
            if name not in known:
                choices = ", ".join(["device", *sorted(known)])
                raise UsageError(f"unknown openvino option {name!r}: choose from {choices}")
        self._properties = {name: value for name, value in _ACCURATE.items() if name in known}
        self._properties |= {name: _property_text(name, value) for name, value in given.items()}

    @property
    def version(self) -> str:
        return str(self._library.api.get_version())

    @property
    def target(self) -> str:
        if self._device == "CPU":
            return super().target
        details = map(self._device_property, ("FULL_DEVICE_NAME", "DEVICE_ARCHITECTURE"))
        return " ".join([self._device, *map(str, details)])

    def compile(self, region: Region, folder: Path | None) -> Binary:
        from buildcache.engines.openvino_compiler import read_region, weight_spans

        api, core = self._library.api, self._library.core
        try:
            model = read_region(api, core, region, may_round=_PRECISION in self.options)
            properties = self._threaded_properties(region.alone)
            compiled = core.compile_model(model, self._device, properties)
            stream = io.BytesIO()
            compiled.export_model(stream)
        except RuntimeError as error:
            raise _failure("compile", error) from None
        blob = stream.getvalue()
        info = {"device": self._device, "properties": self._properties, "alone": region.alone}
        binary = place_blob(blob, folder, info)
        return binary._replace(tensors=weight_spans(blob)) if binary.data else binary

    def load(self, binary: Binary) -> Kernel:
        api, core = self._library.api, self._library.core
        if binary.data is None:
            blob = np.frombuffer(bytearray(binary.code), np.uint8)
        else:
            blob = map_copy_on_write(binary.data)
        try:
            # An exported model does not remember its properties, not even its precision.
            properties = self._threaded_properties(binary.info["alone"])
            compiled = core.import_model(api.Tensor(blob, True), self._device, properties)
            return _Kernel(api, compiled, blob)
        except RuntimeError as error:
            raise _failure("load", error) from None

    def _device_property(self, name: str) -> Any:
        if not isinstance(self._device, str) or not self._device:
            raise UsageError(f"the openvino option 'device' must be a name, not {self._device!r}")
        try:
            return self._library.core.get_property(self._device, name)
        except RuntimeError as error:
            raise _failure(f"use the device {self._device!r}", error) from None

    def _threaded_properties(self, alone: bool) -> dict[str, str]:
        """The properties for a call that takes a thread pool, which OpenVINO keeps for reuse."""
        self._library.started_threads = True
        if self._device != "CPU":
            return self._properties
        if self._library.lost_threads:
            # A pool from before the fork would hang. With no streams, the caller does the work.
            return {**self._properties, "NUM_STREAMS": "0"}
        if alone or not self.options.keys() <= {"device", *_ACCURATE}:
            return self._properties
        # Kernels that take turns are faster in one pool, which would ignore a user's tuning.
        return {**self._properties, "EXCLUSIVE_ASYNC_REQUESTS": "YES"}


class _Kernel(Kernel):
    def __init__(self, api: Any, compiled: Any, blob: NDArray[np.uint8]) -> None:
        self._tensor = api.Tensor
        self._compiled = compiled
        self._blob = blob  # The compiled model's weights point into it.
        self._wide_inputs = [
            index
            for index, port in enumerate(compiled.inputs)
            if port.element_type in (api.Type.i64, api.Type.u64, api.Type.u32)
        ]
        self._filled = _fillable_outputs(compiled)
        filled = {index for index, _, _ in self._filled}
        self._copied = [index for index in range(len(compiled.outputs)) if index not in filled]

    def link(self, weights: Sequence[Any], read_modes: Sequence[ReadMode]) -> Launch:
        first_weight = len(self._compiled.inputs) - len(weights)
        wide_inputs = [index for index in self._wide_inputs if index < first_weight]
        for index in self._wide_inputs[len(wide_inputs) :]:
            _require_32_bits(weights[index - first_weight])
        tensor, filled, copied = self._tensor, self._filled, self._copied
        idle = [self._new_request(weights, first_weight)]

        def launch(inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
            for index in wide_inputs:
                _require_32_bits(inputs[index])
            try:
                request = idle.pop()
            except IndexError:
                request = self._new_request(weights, first_weight)
            results = list(outputs)
            try:
                for index, array in enumerate(inputs):
                    request.set_input_tensor(index, tensor(as_writable(array), True))
                for index, shape, dtype in filled:
                    if results[index] is None:
                        results[index] = np.empty(shape, dtype)
                    request.set_output_tensor(index, tensor(results[index], True))
                request.infer({}, True, False)
                for index in copied:
                    results[index] = request.get_output_tensor(index).data.copy()
            except RuntimeError as error:
                raise _failure("run", error) from None
            idle.append(request)
            return results

        return launch

    def _new_request(self, weights: Sequence[Any], first_weight: int) -> Any:
        try:
            request = self._compiled.create_infer_request()
            for index, weight in enumerate(weights, first_weight):
                request.set_input_tensor(index, self._tensor(as_writable(weight), True))
        except RuntimeError as error:
            raise _failure("link", error) from None
        return request


def _fillable_outputs(compiled: Any) -> list[tuple[int, tuple[int, ...], np.dtype[Any]]]:
    """The index, shape and type of each output that OpenVINO can write straight to our array.

    Ports that carry the same value have one tensor between them, so binding one rebinds them all.
    """
    request = compiled.create_infer_request()
    inputs, outputs = (
        {i: tensors[i].data for i, port in enumerate(ports) if port.partial_shape.is_static}
        for ports, tensors in [
            (compiled.inputs, request.input_tensors),
            (compiled.outputs, request.output_tensors),
        ]
    )
    ports_at = Counter(array.ctypes.data for array in [*inputs.values(), *outputs.values()])
    return [
        (index, array.shape, array.dtype)
        for index, array in outputs.items()
        if ports_at[array.ctypes.data] == 1
    ]


def _require_32_bits(array: NDArray[Any]) -> None:
    """OpenVINO drops the high bits of an integer without a word."""
    # On the small arrays that are usual here, this is several times faster than min and max.
    if array.astype(np.int32).astype(np.int64).tobytes() != array.astype(np.int64).tobytes():
        raise EngineError("openvino computes integers in 32 bits, and an input does not fit")


def _property_text(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "YES" if value else "NO"
    if isinstance(value, str | int | float):
        return str(value)
    raise UsageError(f"the openvino option {name!r} must be text, a number or a boolean")


def _failure(action: str, error: RuntimeError) -> EngineError:
    words = _SOURCE_LOCATION.sub("", str(error)).split() or str(error).split()
    return EngineError(f"openvino cannot {action}: {' '.join(words)[:600]}")
