"""What onnxruntime's providers are, and the devices that they run on. Plugins are loaded here."""

import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from buildcache.digests import digest, digest_file
from buildcache.errors import EngineError
from buildcache.forking import once
from buildcache.patching import warn_once

PLUGINS = "plugin_providers"
"""An option: a list of {"name", "devices" (places among that provider's), "options"}."""
LIBRARIES = "plugin_libraries"
"""An option: the path of a provider's library by its name, for where it is not yet registered."""
_LIBRARY_PATH = "library_path"
# These run each node by a kernel of their own, so onnxruntime can save their model as any other.
_NOT_COMPILING = ("ACL", "Azure", "CPU", "CUDA", "ROCM", "WebGpu", "Xnnpack")
_DRIVERS = ("/sys/module/nvidia/version", "/sys/module/amdgpu/version")


def compiling(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.removesuffix("ExecutionProvider") not in _NOT_COMPILING]


def devices_of(ort: Any, name: str) -> list[Any]:
    return [device for device in ort.get_ep_devices() if device.ep_name == name]


def plugin_option(ort: Any, devices: Sequence[Any], options: Mapping[str, str]) -> dict[str, Any]:
    """What `add_provider_for_devices` was given, as plain values."""
    name = devices[0].ep_name
    offered = devices_of(ort, name)  # One device is always the same Python object.
    places = [offered.index(device) for device in devices]
    return {"name": name, "devices": places, "options": dict(options)}


def chosen_devices(ort: Any, plugin: Mapping[str, Any]) -> list[Any]:
    name, offered = plugin["name"], devices_of(ort, plugin["name"])
    places = plugin.get("devices", [0])
    if max(places) >= len(offered):
        raise EngineError(
            f"{name} offers {len(offered) or 'no'} devices here: is its library registered, "
            f"or named in {LIBRARIES}?"
        )
    return [offered[place] for place in places]


def devices_in_use(ort: Any, names: Sequence[str], options: Mapping[str, Any]) -> list[Any]:
    plugins = [one for one in options.get(PLUGINS, ()) if one["name"] in names]
    if plugins:
        return [device for plugin in plugins for device in chosen_devices(ort, plugin)]
    return [device for name in names for device in devices_of(ort, name)]


def register(ort: Any, libraries: Mapping[str, str]) -> None:
    for name, path in libraries.items():
        if not devices_of(ort, name):
            _register(ort, name.partition(".")[0], path)


@once
def _register(ort: Any, name: str, path: str) -> None:
    try:
        ort.register_execution_provider_library(name, path)
    except Exception as error:  # onnxruntime's errors share no base class
        raise EngineError(f"cannot load the provider {name}: {error}") from None


def libraries(devices: Iterable[Any]) -> dict[str, str]:
    known = [device for device in devices if _LIBRARY_PATH in device.ep_metadata]
    return {device.ep_name: os.path.abspath(device.ep_metadata[_LIBRARY_PATH]) for device in known}


def version(name: str, devices: Iterable[Any]) -> str:
    """A provider that is built in has onnxruntime's version, and one that gives none its file's."""
    short = name.replace("ExecutionProvider", "")
    for said in (device.ep_metadata for device in devices if device.ep_name == name):
        if "version" in said:
            return f"{short}.{said['version']}"
        if _LIBRARY_PATH in said:
            return f"{short}.{_digest_of_library(said[_LIBRARY_PATH])}"
    return short


@functools.cache
def _digest_of_library(path: str) -> str:
    return digest_file(Path(path), "provider library")[:32]


def equalities(ort: Any, devices: Sequence[Any]) -> dict[str, str]:
    """What compiled code is tied to. A provider that names no device may use any of them."""
    from buildcache.engines.openvino_library import cpu_equalities

    hardware = {_describe(device) for device in devices or ort.get_ep_devices()}
    equal = {"device": "+".join(sorted(hardware))}
    if "CPU" in hardware:
        equal |= cpu_equalities()
    for path in _DRIVERS if hardware != {"CPU"} or not devices else ():
        with suppress(OSError):
            equal["driver"] = Path(path).read_text().strip()
    return equal


def _describe(offered: Any) -> str:
    device, said = offered.device, offered.ep_metadata
    if device.type.name == "CPU":
        return "CPU"
    details = {name: value for name, value in said.items() if name != _LIBRARY_PATH}
    return f"{device.type.name}:{device.vendor_id:04x}:{device.device_id:04x}:{digest(details)[:8]}"


@functools.cache
def warn_of_overlaid_builds(package_file: str) -> None:
    """Each build of onnxruntime is a package of its own name, with the same files."""
    site = Path(package_file).parents[1]
    with suppress(OSError):
        found = [name for name in os.listdir(site) if re.match(r"(onnxruntime|ort_).*-info$", name)]
        builds = sorted(
            name.partition("-")[0] for name in found if found[1:] and _owns(site / name)
        )
        if builds[1:]:
            warn_once(
                f"{' and '.join(builds)} are installed over each other, so only one works: "
                "uninstall both, then install the one that you want"
            )


def _owns(listing: Path) -> bool:
    with suppress(OSError):
        return b"\nonnxruntime/__init__.py," in b"\n" + (listing / "RECORD").read_bytes()
    return False
