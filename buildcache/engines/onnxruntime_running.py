"""Runs a session of onnxruntime's, and describes its ports."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from buildcache.engines.onnxruntime_options import one_line
from buildcache.engines.protocol import Binary, Kernel, Launch, Plain, PlainPort, ReadMode
from buildcache.errors import EngineError

# A model with no node, whose one output is its input.
EMPTY_MODEL = bytes.fromhex(
    "0807 3a19 120167 5a090a0178 12040a020801 62090a0178 12040a020801 4202100d"
)
_BINDABLE_TYPES = frozenset(
    f"tensor({name})"
    for name in (
        *("bool", "double", "float", "float16"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
)
_KINDS = {"tensor": "tensor", "seq": "sequence", "optional": "optional"}
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "float4e2m1": "float4_e2m1fn",
    "float8e8m0": "float8_e8m0fnu",
    **{f"float8{end}": f"float8_{end}" for end in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
}


class OnnxRuntimeKernel(Kernel):
    def __init__(self, serve: Callable[[Binary, Sequence[Any]], Any], binary: Binary) -> None:
        self._serve, self._binary = serve, binary
        self._shared: Launch | None = None

    def link(self, weights: Sequence[Any], read_modes: Sequence[ReadMode]) -> Launch:
        info = self._binary.info
        launch = self._shared or launcher(
            self._serve(self._binary, weights), info["inputs"], info["outputs"]
        )
        if not weights:
            self._shared = launch
        return launch


def as_plain(session: Any) -> Plain:
    inputs = [_port(one) for one in session.get_inputs()]
    inputs += [_port(one, has_default=True) for one in session.get_overridable_initializers()]
    outputs = [_port(one) for one in session.get_outputs()]
    launch = launcher(session, [port.name for port in inputs], [port.name for port in outputs])
    return Plain(inputs, outputs, session.get_modelmeta().custom_metadata_map, launch)


def _port(argument: Any, has_default: bool = False) -> PlainPort:
    """Its type is text, such as "seq(tensor(float))"."""
    *containers, element = argument.type.rstrip(")").split("(")
    kind = _KINDS.get(containers[0], "other")
    holds_tensors = kind == "tensor" or (kind != "other" and containers[1:] == ["tensor"])
    dtype = _DTYPES.get(element, element) if holds_tensors else ""
    sizes = tuple(None if size in (-1, "") else size for size in argument.shape)
    return PlainPort(argument.name, dtype, sizes if kind == "tensor" else None, kind, has_default)


def launcher(session: Any, input_names: Sequence[str], output_names: Sequence[str]) -> Launch:
    ports = [*session.get_inputs(), *session.get_outputs()]
    # Only distinct plain tensors can be bound to addresses; for the rest, outputs are copied.
    bindable = all(port.type in _BINDABLE_TYPES for port in ports) and (
        len({*input_names, *output_names}) == len(input_names) + len(output_names)
    )

    # Up to 1.24, an input that is also an output comes back as itself.
    passed_on = {*input_names} & {*output_names}

    def launch(inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        feed = {name: one for name, one in zip(input_names, inputs, strict=True) if one is not None}
        try:
            if bindable and any(output is not None for output in outputs):
                return launch_bound(feed, outputs)
            results: Sequence[Any] = session.run(output_names, feed)
        except Exception as error:
            raise EngineError(f"onnxruntime: {one_line(error)}") from error
        if not passed_on:
            return results
        named = zip(output_names, results, strict=True)
        return [copy.deepcopy(one) if name in passed_on else one for name, one in named]

    def launch_bound(feed: Mapping[str, Any], outputs: Sequence[Any]) -> Sequence[Any]:
        binding = session.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for name, array in zip(output_names, outputs, strict=True):
            if array is None:
                binding.bind_output(name)
            else:
                binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        session.run_with_iobinding(binding)
        if all(array is not None for array in outputs):
            return outputs
        made = zip(outputs, binding.get_outputs(), strict=True)
        return [value.numpy().copy() if array is None else array for array, value in made]

    return launch
