"""The IREE engine, for this CPU. A kernel is a VM module; only compiling needs the compiler."""

import functools
import os
import re
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildcache.engines.extras import require
from buildcache.engines.native import abandon, as_writable, map_copy_on_write, place_blob
from buildcache.engines.protocol import Binary, Engine, Kernel, Launch, ReadMode, Region
from buildcache.errors import EngineError, UsageError

_DRIVERS = ("local-task", "local-sync")
_ELEMENT_KINDS = {"b": "BOOL", "i": "SINT", "u": "UINT", "f": "FLOAT"}
_BOOL = np.dtype(bool)
_BOILERPLATE = re.compile(r"Error invoking function: |\S+:\d+: |; while (invoking|calling) .*")
# IREE raises a different built-in error for each status code.
_STATUS_ERRORS = (RuntimeError, ValueError, IndexError, MemoryError)


class Iree(Engine):
    """The options are `flags`, a list for iree-compile, and `driver`.

    The driver "local-task" (the default) runs on every core; "local-sync" runs on the caller's
    thread, which suits very small models.
    """

    name = "iree"
    default_weights = "bound"
    alignment = 64
    # Safe because results are copied to their places only after the kernel has finished.
    in_place_ops = frozenset({"Add", "Div", "Mul", "Relu", "Sigmoid", "Sub", "Tanh"})
    parallel_compiles = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        for name in options:
            if name not in ("driver", "flags"):
                raise UsageError(f"unknown iree option {name!r}: choose from driver, flags")
        self._driver = options.get("driver", _DRIVERS[0])
        if self._driver not in _DRIVERS:
            raise UsageError(
                f"unknown iree driver {self._driver!r}: choose from {', '.join(_DRIVERS)}"
            )
        self._flags = options.get("flags", [])
        if not isinstance(self._flags, list | tuple) or not all(
            isinstance(flag, str) and flag.startswith("--") for flag in self._flags
        ):
            raise UsageError(
                "the iree option 'flags' must be a list such as ['--iree-opt-level=O2'], "
                f"not {self._flags!r}"
            )
        # The native module alone: iree.runtime adds ml_dtypes, which can outlast a whole hit.
        self._api = require("iree._runtime_libs._runtime", "iree")
        self._release = require("iree._runtime_libs.version", "iree").VERSION

    @property
    def version(self) -> str:
        return str(self._release)

    def compile(self, region: Region, folder: Path | None) -> Binary:
        from buildcache.engines import iree_compiler
        from buildcache.engines.preparation import port_dtypes

        iree_compiler.require_release(self.version)
        graph = region.model.graph
        port_dtypes(graph.input, self.name)
        outputs = [dtype.name for dtype in port_dtypes(graph.output, self.name)]
        flags = iree_compiler.choose_flags(graph.input, self._flags)
        model, guards = iree_compiler.prepare(region)
        blob = iree_compiler.compile_model(model, flags)
        binary = place_blob(blob, folder, {"flags": flags, "outputs": outputs, "guards": guards})
        if binary.data is None:
            return binary
        return binary._replace(tensors=iree_compiler.weight_spans(model, blob))

    def load(self, binary: Binary) -> Kernel:
        return _Kernel(_device(self._api, self._driver), binary)


class _Device:
    """A CPU device and its worker threads, shared by every kernel in the process."""

    def __init__(self, api: Any, driver: str) -> None:
        self.api = api
        self.instance = api.VmInstance()
        self.kernels: weakref.WeakSet[_Kernel] = weakref.WeakSet()
        self._driver = driver
        self._opened: tuple[Any, Any] | None = None
        self._memory = int(api.MemoryType.HOST_LOCAL) | int(api.MemoryType.DEVICE_VISIBLE)
        self._usage = int(api.BufferUsage.DEFAULT) | int(api.BufferUsage.MAPPING)
        # Views come from a device without workers, so that they stay valid after a fork.
        self._host = api.create_hal_driver("local-sync").create_default_device()
        self._allocator = self._host.allocator
        self._element_types: dict[np.dtype[Any], int] = {}
        # Kernels may well outlive the bindings at exit, which would print a report of each.
        api.disable_leak_checker()
        os.register_at_fork(after_in_child=self._forget_threads)

    def new_context(self, module: Any) -> Any:
        if self._opened is None:
            device = self.api.create_hal_driver(self._driver).create_default_device()
            self._opened = device, self.api.create_hal_module(self.instance, device)
        return self.api.VmContext(self.instance, [self._opened[1], module])

    def bind(self, array: NDArray[Any], owners: list[Any]) -> Any:
        """A view of an array's own memory, valid for as long as what this adds to `owners`."""
        dtype = array.dtype
        if dtype not in self._element_types:
            name = f"{_ELEMENT_KINDS[dtype.kind]}_{dtype.itemsize * 8}"
            self._element_types[dtype] = int(getattr(self.api.HalElementType, name))
        if array.size:
            memory = as_writable(array)
            buffer = self._allocator.import_host_allocation(memory, self._memory, self._usage)
        else:
            buffer = self._allocator.allocate_buffer(self._memory, self._usage, 64)
        owners.append(buffer)
        return self.api.HalBufferView(buffer, array.shape, self._element_types[dtype]).ref

    def _forget_threads(self) -> None:
        abandon((self._host, self._opened))
        self._opened = None
        for kernel in self.kernels:
            abandon(kernel.idle_contexts)
            kernel.idle_contexts = []


_device = functools.cache(_Device)


class _Kernel(Kernel):
    def __init__(self, device: _Device, binary: Binary) -> None:
        self._device = device
        self._dtypes = [np.dtype(name) for name in binary.info["outputs"]]
        self._guards = list(enumerate(binary.info["guards"], len(self._dtypes)))
        modules = device.api.VmModule
        try:
            if binary.data is None:
                self._module = modules.copy_buffer(device.instance, binary.code)
            else:
                self._module = modules.wrap_buffer(device.instance, map_copy_on_write(binary.data))
            # A context serves one thread at a time.
            self.idle_contexts = [device.new_context(self._module)]
        except _STATUS_ERRORS as error:
            raise _failure("load", error) from None
        self._function = self._module.lookup_function("main")
        device.kernels.add(self)

    def link(self, weights: Sequence[Any], read_modes: Sequence[ReadMode]) -> Launch:
        owners: list[Any] = []
        try:
            views = [self._device.bind(weight, owners) for weight in weights]
        except _STATUS_ERRORS as error:
            raise _failure("link", error) from None
        return functools.partial(self._launch, views, owners)

    def _launch(
        self,
        weights: list[Any],
        weight_owners: list[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> Sequence[Any]:
        device, api = self._device, self._device.api
        owners = [weight_owners]
        arguments = api.VmVariantList(len(inputs) + len(weights))
        results = api.VmVariantList(len(outputs))
        try:
            for array in inputs:
                arguments.push_ref(device.bind(array, owners))
            for view in weights:
                arguments.push_ref(view)
            try:
                context = self.idle_contexts.pop()
            except IndexError:
                context = device.new_context(self._module)
            context.invoke(self._function, arguments, results)
            self.idle_contexts.append(context)
            for index, failure in self._guards:
                mask = _copy_result(results.get_as_object(index, api.HalBufferView), _BOOL, None)
                if not mask.all():
                    raise EngineError(f"iree cannot run: {failure}")
            return [
                _copy_result(results.get_as_object(index, api.HalBufferView), dtype, outputs[index])
                for index, dtype in enumerate(self._dtypes)
            ]
        except _STATUS_ERRORS as error:
            raise _failure("run", error) from None


def _copy_result(view: Any, dtype: np.dtype[Any], output: NDArray[Any] | None) -> NDArray[Any]:
    """Always a copy, as IREE may return an input, a constant, or part of a larger buffer."""
    shape = tuple(view.shape)
    if output is None or output.shape != shape:
        output = np.empty(shape, dtype)
    if view.byte_length != output.nbytes:
        raise EngineError(f"iree did not return {dtype}: remove any flag that changes types")
    if output.size:
        output[...] = view.map().asarray(shape, dtype)
    return output


def _failure(action: str, error: Exception) -> EngineError:
    # What follows the first line is a trace through the VM's bytecode.
    diagnosis = _BOILERPLATE.sub("", str(error).partition("\n")[0]).rstrip("; ")
    return EngineError(f"iree cannot {action}: {diagnosis}")
