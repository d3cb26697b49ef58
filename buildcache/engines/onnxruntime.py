"""onnxruntime. A kernel is its optimised model, loaded with the optimiser off."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

from buildcache.digests import digest, digest_bytes
from buildcache.engines.cpu import cpu_target
from buildcache.engines.native import abandon
from buildcache.engines.onnxruntime_options import CPU, one_line, providers, session_options
from buildcache.engines.protocol import Binary, Engine, Kernel, Launch, ReadMode, Region
from buildcache.errors import EngineError
from buildcache.files import map_file

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_SAVED_DATA_NAME = "session.optimized_model_external_initializers_file_name"
_SAVE_PREPACKED = "session.save_external_prepacked_constant_initializers"

# A region without these gets no thread pool: a model cut into nodes would start hundreds.
_THREADED_OPS = ("Attention", "Conv", "Einsum", "GRU", "Gemm", "If", "LSTM", "Loop", "MatMul")
_PREPACKED_OPS = ("Attention", "GRU", "Gemm", "LSTM", "MatMul")
_BINDABLE_TYPES = frozenset(
    f"tensor({name})"
    for name in (
        *("bool", "double", "float", "float16"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
)

live_sessions: WeakSet[Any] = WeakSet()
os.register_at_fork(after_in_child=lambda: abandon(list(live_sessions)))


class OnnxRuntime(Engine):
    name = "onnxruntime"
    full_onnx = True
    maps_external_data = True
    in_place_ops = frozenset(
        {
            *("Abs", "Add", "Ceil", "Div", "Exp", "Floor", "LeakyRelu", "Log", "Mul", "Neg"),
            *("Reciprocal", "Relu", "Sigmoid", "Sqrt", "Sub", "Tanh"),
        }
    )

    def __init__(self, options: Mapping[str, Any]) -> None:
        import onnxruntime

        super().__init__(options)
        self.ort: Any = onnxruntime
        self._providers = providers(options)
        session_options(onnxruntime, options, {})  # refuses bad options before any work
        self._libraries = [
            digest_bytes(map_file(Path(path), "custom operator library"))
            for path in options.get("custom_ops_libraries", ())
        ]

    @property
    def version(self) -> str:
        libraries = f"+operators.{digest(self._libraries)[:32]}" if self._libraries else ""
        return f"{self.ort.__version__}{libraries}"

    @property
    def target(self) -> str:
        # onnxruntime falls back to the CPU where a provider is missing, which is another target.
        asked = {name for name, _ in self._providers} or set(self.ort.get_available_providers())
        present = asked.intersection(self.ort.get_available_providers()) - {CPU}
        return " ".join([cpu_target(), *sorted(present)])

    def compile(self, region: Region, folder: Path | None) -> Binary:
        from buildcache.engines import onnxruntime_files as files

        graph = region.model.graph
        names = [port.name for port in graph.input]
        split = len(names) - region.bound
        info: dict[str, Any] = {
            "inputs": names[:split],
            "weights": names[split:],
            "outputs": [port.name for port in graph.output],
            "alone": region.alone,
            "threaded": region.alone
            or _has_any(files.operator_counts(region.model), _THREADED_OPS),
        }
        config = {_DATA_FOLDER: str(region.data_folder)} if region.data_folder else {}
        if folder is None:
            files.declare_constant(region.model, info["weights"])
            # Bound weights have no bytes for the optimiser to read.
            info |= {"optimize_on_load": not region.bound, "config": config}
            return Binary(region.model.SerializeToString(), info=info)

        source = region.model.SerializeToString()
        settings = self.settings({**config, _SAVED_DATA_NAME: "data"})
        settings.optimized_model_filepath = str(folder / "model.onnx")
        try:
            self.open(source, settings)
        except EngineError as error:
            self.open(source, self.settings(config))  # raises if the model itself is at fault
            raise OSError(f"onnxruntime cannot save the compiled model: {error}") from None
        model, tensors = files.read_saved(folder / "model.onnx", folder / "data")
        files.declare_constant(model, info["weights"])
        info["operators"] = files.operator_counts(model)
        return Binary(
            model.SerializeToString(), folder / "data" if tensors else None, tensors, info
        )

    def load(self, binary: Binary) -> Kernel:
        return OnnxRuntimeKernel(self, binary)

    def prepack(self, binary: Binary, folder: Path) -> Binary | None:
        if binary.info["weights"] or not _has_any(binary.info["operators"], _PREPACKED_OPS):
            return None
        settings = self.load_settings(binary, {_SAVED_DATA_NAME: "data", _SAVE_PREPACKED: "1"})
        settings.optimized_model_filepath = str(folder / "model.onnx")
        self.open(binary.code, settings)
        packed = Binary((folder / "model.onnx").read_bytes(), folder / "data", info=binary.info)
        if b"prepacked_0" not in packed.code:
            return None
        self.open(packed.code, self.load_settings(packed, {}))  # finds a write that was cut short
        return packed

    def settings(self, config: Mapping[str, str]) -> Any:
        return session_options(self.ort, self.options, config)

    def load_settings(self, binary: Binary, config: Mapping[str, str]) -> Any:
        info = binary.info
        config = {
            _DATA_FOLDER: str(binary.data.parent) if binary.data else os.sep,
            **info.get("config", {}),
            # Idle sessions would spin against the one whose turn it is.
            **({} if info["alone"] else {"session.force_spinning_stop": "1"}),
            **config,
        }
        settings = self.settings(config)
        if not info.get("optimize_on_load"):
            settings.graph_optimization_level = self.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if not info["threaded"]:
            settings.intra_op_num_threads = 1
        return settings

    def open(self, model: bytes, settings: Any) -> Any:
        try:
            session = self.ort.InferenceSession(
                model,
                settings,
                providers=self._providers or None,
                disabled_optimizers=self.options.get("disabled_optimizers"),
                enable_fallback=False,
                read_config_from_model=False,
            )
        except Exception as error:  # onnxruntime's errors share no base class
            raise EngineError(f"onnxruntime: {one_line(error)}") from error
        live_sessions.add(session)
        return session

    def serve(self, binary: Binary, weights: Sequence[Any]) -> Any:
        """Open the session that runs a binary."""
        settings = self.load_settings(binary, {})
        values = [self.ort.OrtValue.ortvalue_from_numpy(weight) for weight in weights]
        for name, value in zip(binary.info["weights"], values, strict=True):
            settings.add_initializer(name, value)
        session = self.open(binary.code, settings)
        session.bound_weights = values  # onnxruntime keeps only their addresses
        return session


class OnnxRuntimeKernel(Kernel):
    def __init__(self, engine: OnnxRuntime, binary: Binary) -> None:
        self._engine, self._binary = engine, binary
        self._shared: Launch | None = None

    def link(self, weights: Sequence[Any], read_modes: Sequence[ReadMode]) -> Launch:
        launch = self._shared or _launcher(
            self._engine.serve(self._binary, weights), self._binary.info
        )
        if not weights:
            self._shared = launch
        return launch


def _launcher(session: Any, info: Mapping[str, Any]) -> Launch:
    input_names, output_names = info["inputs"], info["outputs"]
    ports = [*session.get_inputs(), *session.get_outputs()]
    # Only distinct plain tensors can be bound to addresses; for the rest, outputs are copied.
    bindable = all(port.type in _BINDABLE_TYPES for port in ports) and (
        len({*input_names, *output_names}) == len(input_names) + len(output_names)
    )

    def launch(inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        feed = {name: one for name, one in zip(input_names, inputs, strict=True) if one is not None}
        try:
            if bindable and any(output is not None for output in outputs):
                return launch_bound(feed, outputs)
            results: Sequence[Any] = session.run(output_names, feed)
        except Exception as error:
            raise EngineError(f"onnxruntime: {one_line(error)}") from error
        return results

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


def _has_any(operators: Mapping[str, int], families: Sequence[str]) -> bool:
    return any(family in operator for operator in operators for family in families)


def evaluate(model: bytes) -> list[Any]:
    """Compute the outputs of a model that has no inputs, with no optimiser and no thread pool."""
    engine = OnnxRuntime({"graph_optimization_level": "disable_all", "intra_op_num_threads": 1})
    session = engine.open(model, engine.settings({}))
    try:
        return list(session.run(None, {}))
    except Exception as error:
        raise EngineError(f"onnxruntime: {one_line(error)}") from error
