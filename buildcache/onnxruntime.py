"""onnxruntime with a cached `InferenceSession`: `from buildcache import onnxruntime as ort`.

Every other name is onnxruntime's own. The cache is set up by the environment, as for a `Session`.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import onnxruntime as _ort

from buildcache.digests import digest, digest_bytes
from buildcache.engines import Binary
from buildcache.engines.onnxruntime import OnnxRuntime
from buildcache.engines.onnxruntime import live_sessions as _live_sessions
from buildcache.engines.onnxruntime_options import ATTRIBUTES, CPU, ENUMS, providers
from buildcache.errors import BuildCacheError, UsageError
from buildcache.faults import warn
from buildcache.flow import hit
from buildcache.report import Report
from buildcache.session import Session

__all__ = [name for name in dir(_ort) if not name.startswith("_")]

# These change what is logged and no result, so they are applied but stay out of the fingerprint.
_DIAGNOSTICS = (
    "enable_profiling",
    "log_severity_level",
    "log_verbosity_level",
    "logid",
    "profile_file_prefix",
)
_GETTERS = ("get_session_config_entry", "has_providers")
# With these, onnxruntime reads or writes files of its own while it makes a session.
_FILE_ENTRIES = (
    "ep.context",
    "session.load_model_format",
    "session.model_external_initializers",
    "session.optimized_model",
    "session.save_",
)
_NO_VERSION = 2**63 - 1


def __getattr__(name: str) -> Any:
    if name == "__path__":  # or onnxruntime's modules could be imported a second time, as ours
        raise AttributeError(name)
    return getattr(_ort, name)


def __dir__() -> list[str]:
    return dir(_ort)


class SessionOptions(_ort.SessionOptions):  # type: ignore[misc]
    """onnxruntime's options, which also record the settings that cannot be read back."""

    def __init__(self) -> None:
        super().__init__()
        self._recorded: dict[str, Any] = {}
        self._initializers: dict[str, Any] = {}
        self._unrecorded: list[str] = []

    def add_session_config_entry(self, key: str, value: str) -> None:
        super().add_session_config_entry(key, value)
        self._recorded[key] = value
        if key.startswith(_FILE_ENTRIES) or "." not in key:
            self._unrecorded.append(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        super().add_free_dimension_override_by_name(name, size)
        self._recorded.setdefault("dimensions_by_name", {})[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        super().add_free_dimension_override_by_denotation(denotation, size)
        self._recorded.setdefault("dimensions_by_denotation", {})[denotation] = size

    def register_custom_ops_library(self, path: str) -> None:
        super().register_custom_ops_library(path)
        self._recorded.setdefault("custom_ops_libraries", []).append(os.path.abspath(path))

    def add_initializer(self, name: str, value: Any) -> None:
        super().add_initializer(name, value)
        self._initializers[name] = value


def _noting_use(name: str) -> Callable[..., Any]:
    def method(self: SessionOptions, *arguments: Any, **keywords: Any) -> Any:
        self._unrecorded.append(name)
        return getattr(_ort.SessionOptions, name)(self, *arguments, **keywords)

    return method


# Whatever else onnxruntime offers, now or in a later release, turns the cache off if it is used.
_UNKNOWN_ATTRIBUTES = []
for _name in dir(_ort.SessionOptions):
    if _name.startswith("_") or _name in (*ATTRIBUTES, *ENUMS, *_DIAGNOSTICS, *_GETTERS):
        continue
    if isinstance(getattr(_ort.SessionOptions, _name), property):
        _UNKNOWN_ATTRIBUTES.append(_name)
    elif _name not in vars(SessionOptions):
        setattr(SessionOptions, _name, _noting_use(_name))


class InferenceSession(_ort.InferenceSession):  # type: ignore[misc]
    """onnxruntime's session, made from the cache. `report` says how."""

    report: Report

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._given = (path_or_bytes, sess_options, kwargs)
        self._metadata: SimpleNamespace | None = None
        try:
            self._open_cached(_engine_options(sess_options, providers, provider_options, kwargs))
            return
        except BuildCacheError as error:
            cause = str(error)
        # If the model or an option is at fault, this raises what onnxruntime's users expect.
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        _live_sessions.add(self)
        self.report = Report(outcome="uncached", kernels_compiled=1, reasons=[cause])
        warn(f"running without the cache: {cause}")

    def _open_cached(self, options: Mapping[str, Any]) -> None:
        source, settings, keywords = self._given
        if not isinstance(source, str | bytes | os.PathLike):
            raise UsageError("onnxruntime takes a path or bytes")
        with Session() as session:
            request, opened = session._request(engine_options=options), session._source(source)
            engine = _Engine(request.engine_options, settings, opened.main_digest)
            model = hit.build(session._call(None), opened, request, lambda: engine)
        # The original is kept, since a forked child finds the native session through it.
        self.__dict__.update(vars(engine.session), _original=engine.session)
        self._model_path = None if isinstance(source, bytes) else os.fspath(source)
        self._model_bytes = source if isinstance(source, bytes) else None
        if int(keywords.get("enable_fallback", 1)):
            self.enable_fallback()
        self.report, details = model.report, model._details
        self._metadata = SimpleNamespace(
            custom_metadata_map=dict(details.metadata),
            description=details.description,
            domain=details.domain,
            graph_description=details.graph_description,
            graph_name=details.graph_name,
            producer_name=details.producer_name,
            version=details.version if details.HasField("version") else _NO_VERSION,
        )

    def get_modelmeta(self) -> Any:
        return self._metadata or super().get_modelmeta()

    def get_session_options(self) -> Any:
        return self._given[1] or SessionOptions()

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        source, settings, keywords = self._given
        InferenceSession.__init__(self, source, settings, providers, provider_options, **keywords)


class _Engine(OnnxRuntime):
    """Adds the settings that are not plain values, and hands over the session that it opens."""

    session: Any

    def __init__(
        self, options: Mapping[str, Any], given: SessionOptions | None, source: Callable[[], str]
    ) -> None:
        super().__init__(options)
        self.ort = _ort  # even if this module stands in for it in sys.modules
        self._given, self._source = given or SessionOptions(), source

    @functools.cached_property
    def version(self) -> str:
        if not self._given._initializers:
            return super().version
        arrays = {name: value.numpy() for name, value in self._given._initializers.items()}
        added = {
            name: (array.dtype.name, array.shape, digest_bytes(array.tobytes()))
            for name, array in arrays.items()
        }
        # They are given by name, and a fingerprint has no names, so the very source counts.
        return f"{super().version}+initializers.{digest(added, self._source())[:32]}"

    def settings(self, config: Mapping[str, str]) -> Any:
        settings = super().settings(config)
        for name, value in self._given._initializers.items():
            settings.add_initializer(name, value)
        return settings

    def prepack(self, binary: Binary, folder: Any) -> Binary | None:
        return None if self._given._initializers else super().prepack(binary, folder)

    def serve(self, binary: Binary, weights: Sequence[Any]) -> Any:
        settings = self.load_settings(binary, {})
        for name in _DIAGNOSTICS:
            setattr(settings, name, getattr(self._given, name))
        self.session = self.open(binary.code, settings)
        return self.session


def _engine_options(
    settings: Any, chosen: Any, chosen_options: Any, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Only what differs from the defaults, so that `buildcache save` warms the same entry."""
    options = {} if settings is None else _recorded(settings)
    unknown = set(keywords) - {"disabled_optimizers", "enable_fallback"}
    if unknown or os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1":
        raise UsageError(f"{min(unknown, default='ORT_LOAD_CONFIG_FROM_MODEL')} cannot be cached")
    if keywords.get("disabled_optimizers"):
        options["disabled_optimizers"] = sorted(keywords["disabled_optimizers"])
    if isinstance(chosen, str):
        raise UsageError("providers must be a list")
    listed = providers({"providers": chosen or [], "provider_options": chosen_options})
    only_cpu = set(_ort.get_available_providers()) <= {CPU, "AzureExecutionProvider"}
    if listed != [(CPU, {})] and (listed or not only_cpu):
        options["providers"] = listed
    return options


def _recorded(settings: Any) -> dict[str, Any]:
    if not isinstance(settings, SessionOptions):
        raise UsageError(
            "onnxruntime's own SessionOptions cannot be read back: "
            "use buildcache.onnxruntime.SessionOptions"
        )
    defaults = _ort.SessionOptions()
    changed = {
        name: getattr(settings, name)
        for name in (*ATTRIBUTES, *ENUMS, *_UNKNOWN_ATTRIBUTES)
        if getattr(settings, name) != getattr(defaults, name)
    }
    uncacheable = [
        *settings._unrecorded,
        *(name for name in _UNKNOWN_ATTRIBUTES if name in changed),
    ]
    on_devices = [name for name, v in settings._initializers.items() if v.device_name() != "cpu"]
    if uncacheable or on_devices:
        raise UsageError(f"a session that uses {[*uncacheable, *on_devices][0]} cannot be cached")
    return changed | settings._recorded
