"""Turns engine options into onnxruntime's `SessionOptions` and providers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from buildcache.engines.onnxruntime_providers import LIBRARIES, PLUGINS, chosen_devices
from buildcache.errors import BuildCacheError, UsageError

CPU = "CPUExecutionProvider"

# Each enumeration's type, and the prefix of its members that an option may leave out.
ENUMS = {
    "graph_optimization_level": ("GraphOptimizationLevel", ("ORT_", "ORT_ENABLE_")),
    "execution_mode": ("ExecutionMode", ("ORT_",)),
    "execution_order": ("ExecutionOrder", ()),
}
ATTRIBUTES = (
    "enable_cpu_mem_arena",
    "enable_mem_pattern",
    "enable_mem_reuse",
    "inter_op_num_threads",
    "intra_op_num_threads",
    "use_deterministic_compute",
    "use_per_session_threads",
)
DIAGNOSTICS = (
    "enable_profiling",
    "log_severity_level",
    "log_verbosity_level",
    "logid",
    "profile_file_prefix",
)
SHARE_PREPACKED = "share_prepacked"
LOAD_TIME = frozenset(
    {
        SHARE_PREPACKED,
        *DIAGNOSTICS,
        *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"),
        *("execution_mode", "execution_order", "inter_op_num_threads", "intra_op_num_threads"),
        *("session.dynamic_block_base", "session.force_spinning_stop"),
        *("session.inter_op.allow_spinning", "session.intra_op.allow_spinning"),
        *("session.inter_op.spin_backoff_max", "session.intra_op.spin_backoff_max"),
        *("session.inter_op.spin_duration_us", "session.intra_op.spin_duration_us"),
        *("session.intra_op_thread_affinities", "session.prepack.enable_parallel"),
        *("session.use_device_allocator_for_initializers", "session.use_env_allocators"),
    }
)
"""The options that leave the optimised model as it is."""
_OTHERS = (
    *(LIBRARIES, PLUGINS),
    "custom_ops_libraries",
    "dimensions_by_denotation",
    "dimensions_by_name",
    "disabled_optimizers",
    "provider_options",
    "providers",
    SHARE_PREPACKED,
)


def session_options(ort: Any, options: Mapping[str, Any], config: Mapping[str, str]) -> Any:
    """`config` holds our own configuration entries; a name with a dot is the user's."""
    settings = ort.SessionOptions()
    settings.log_severity_level = 4  # errors arrive as exceptions
    entries = dict(config)
    for name, value in options.items():
        try:
            if "." in name:
                entries[name] = str(int(value) if isinstance(value, bool) else value)
            else:
                _apply(ort, settings, name, value)
        except BuildCacheError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            cause = "" if isinstance(error, TypeError) else f": {one_line(error)}"
            raise UsageError(f"onnxruntime's option {name} cannot be {value!r}{cause}") from None
    for name, value in entries.items():
        settings.add_session_config_entry(name, value)
    return settings


def unprofiled(settings: Any) -> Any:
    """For a session of our own, which must leave no file behind."""
    settings.enable_profiling = False
    return settings


def saving_to(folder: Path, settings: Any) -> Any:
    settings.optimized_model_filepath = str(folder / "model.onnx")
    settings.log_severity_level = 4  # or it warns that the model suits one machine
    return unprofiled(settings)


def _apply(ort: Any, settings: Any, name: str, value: Any) -> None:
    if name in ATTRIBUTES or name in DIAGNOSTICS:
        setattr(settings, name, value)
    elif name in ENUMS:
        setattr(settings, name, _member(ort, name, value))
    elif name == "dimensions_by_name":
        for dimension, size in value.items():
            settings.add_free_dimension_override_by_name(dimension, size)
    elif name == "dimensions_by_denotation":
        for dimension, size in value.items():
            settings.add_free_dimension_override_by_denotation(dimension, size)
    elif name == "custom_ops_libraries":
        for path in value:
            settings.register_custom_ops_library(path)
    elif name == SHARE_PREPACKED and value not in (True, False):
        raise UsageError(f"onnxruntime's option {name} is true or false, not {value!r}")
    elif name == PLUGINS:
        for plugin in value:
            own = {key: str(text) for key, text in plugin.get("options", {}).items()}
            settings.add_provider_for_devices(chosen_devices(ort, plugin), own)
    elif name not in _OTHERS:
        known = ", ".join(sorted([*ENUMS, *ATTRIBUTES, *DIAGNOSTICS, *_OTHERS]))
        raise UsageError(
            f"onnxruntime has no option {name!r}: use {known}, or a configuration entry"
        )


def _member(ort: Any, name: str, value: object) -> Any:
    type_name, prefixes = ENUMS[name]
    members = getattr(ort, type_name).__members__
    for label, member in members.items():
        spellings = {label, str(int(member)), *(label.removeprefix(start) for start in prefixes)}
        if str(value).upper() in spellings:
            return member
    raise UsageError(f"onnxruntime's option {name} is one of {', '.join(members)}, not {value!r}")


def providers(options: Mapping[str, Any]) -> list[tuple[str, dict[str, str]]]:
    """Each provider with its options, given as onnxruntime takes them."""
    listed = options.get("providers", [] if options.get(PLUGINS) else [CPU])
    listed = [listed] if isinstance(listed, str) else listed
    try:
        apart = options.get("provider_options") or [{}] * len(listed)
        pairs = [
            (item, settings) if isinstance(item, str) else item
            for item, settings in zip(listed, apart, strict=True)
        ]
        return [(name, {key: str(value) for key, value in own.items()}) for name, own in pairs]
    except (TypeError, ValueError, AttributeError):
        raise UsageError(
            "providers must be a list of names or (name, options) pairs, as long as any "
            "provider_options"
        ) from None


def one_line(error: BaseException) -> str:
    return " ".join(str(error).removeprefix("[ONNXRuntimeError] : ").split())
