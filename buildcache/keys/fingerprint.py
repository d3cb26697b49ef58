"""The named parts of a fingerprint, and what a change in each means to a person."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from buildcache.digests import digest
from buildcache.engines import Engine
from buildcache.keys.request import BUILDER, Request
from buildcache.model.root import shape_text, type_text
from buildcache.model.root_pb2 import RootModel, Type, Weight

_NAMED_AT_MOST = 3


def machine_parts(engine: Engine) -> dict[str, str]:
    """The parts that a model's source and options do not decide."""
    return {
        "engine": f"{engine.name} {engine.version}",
        "target": engine.target,
        "builder": BUILDER,
    }


def suits(parts: Mapping[str, str], engine: Engine) -> bool:
    return all(parts.get(name) == value for name, value in machine_parts(engine).items())


def model_parts(
    structure: str,
    outline: RootModel,
    gears: Sequence[Sequence[Type]],
    request: Request,
    engine: Engine,
) -> dict[str, str]:
    """Large parts are digests. Small ones stay readable, as JSON, so that a miss can quote them."""
    names = [port.name for port in outline.inputs]
    options = {
        "weights": request.weights,
        "partition": request.partition,
        "generalize": request.generalize,
        "engine_options": request.engine_options,
    }
    variables = {
        one.name: [type_text(one.type), one.input, one.output if one.HasField("output") else None]
        for one in outline.variables
    }
    return {
        "structure": structure,
        "weights": digest([weight.digest for weight in outline.source_weights]),
        "shapes": _json([dict(zip(names, map(shape_text, gear), strict=True)) for gear in gears]),
        "variables": _json(variables),
        "options": _json(options),
        **machine_parts(engine),
    }


def differences(
    old: Mapping[str, str],
    new: Mapping[str, str],
    old_weights: Sequence[Weight] = (),
    new_weights: Sequence[Weight] = (),
) -> list[str]:
    """One line for each part that differs."""
    lines = []
    for name in new:
        before, after = old.get(name, ""), new[name]
        if before == after:
            continue
        if name == "structure":
            change = "the operators, their attributes, or the inputs and outputs changed"
        elif name == "weights":
            change = _weights_change(old_weights, new_weights)
        elif name == "target":
            change = _feature_change(before.split(), after.split())
        elif name == "engine" and before.partition(" ")[0] == after.partition(" ")[0]:
            change = f"{before.partition(' ')[2]} → {after.partition(' ')[2]}"
        elif name == "shapes":
            change = f"{_gears_text(before)} → {_gears_text(after)}"
        elif name in ("options", "variables"):
            change = ", ".join(_setting_changes(json.loads(before or "{}"), json.loads(after)))
        else:
            change = f"{before} → {after}"
        lines.append(f"{name}: {change}")
    return lines


def _json(value: object) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _some(names: Sequence[str]) -> str:
    return ", ".join([*names[:_NAMED_AT_MOST], *(["…"] if len(names) > _NAMED_AT_MOST else [])])


def _weights_change(old: Sequence[Weight], new: Sequence[Weight]) -> str:
    if len(old) != len(new):
        return f"{len(old)} tensors → {len(new)}"
    changed = [now.name for then, now in zip(old, new, strict=True) if then.digest != now.digest]
    return f"{len(changed)} of {len(new)} changed ({_some(changed)})"


def _feature_change(old: Sequence[str], new: Sequence[str]) -> str:
    lacks, has = [one for one in old if one not in new], [one for one in new if one not in old]
    sides = [f"{verb} {_some(names)}" for verb, names in (("lacks", lacks), ("has", has)) if names]
    return f"this machine {' and '.join(sides)}"


def _gears_text(part: str) -> str:
    gears = [
        " ".join(f"{name}{shape}" for name, shape in gear.items())
        for gear in json.loads(part or "[]")
    ]
    return "; ".join(gears) or "as declared"


def _setting_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted({*old, *new}):
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _setting_changes(before, after)
        elif _json(before) != _json(after):
            yield f"{name} {_setting_text(before)} → {_setting_text(after)}"


def _setting_text(value: object) -> str:
    return "unset" if value is None else value if isinstance(value, str) else _json(value)
