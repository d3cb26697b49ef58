"""Reads the values of flags."""

import json
import re
from typing import Any

from buildcache.errors import UsageError

# trtexec writes `a:1x8,b:1x8` and atc `a:1,8;b:1,8`. A name may have colons of its own.
_SIZE = r"\s*(?:-1|\d{1,19})\s*"
_SHAPE = re.compile(rf"\s*(.+?)\s*[=:]({_SIZE}(?:[x,]{_SIZE})*)(?:[,;]|$)")
_AGE = re.compile(r"(\d{1,9}(?:\.\d+)?)\s*([a-z]+)")
_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}


def shapes(text: str) -> dict[str, list[int]]:
    found, position = {}, 0
    while match := _SHAPE.match(text, position):
        if match[1] in found:
            raise UsageError(f"--shapes names {match[1]!r} twice: repeat the flag to make gears")
        found[match[1]] = [int(size) for size in re.split("[x,]", match[2])]
        position = match.end()
    if not found or text[position:].strip():
        raise UsageError(f"--shapes is written like ids=1x128,mask=1x128, not {text!r}")
    return found


def engine_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise UsageError(f"--engine-option is written NAME=VALUE, not {text!r}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def seconds(age: str) -> float:
    if match := _AGE.fullmatch(age.strip().lower()):
        for unit, length in _SECONDS.items():
            if unit.startswith(match[2]):
                return float(match[1]) * length
    raise UsageError(f"{age!r} is not an age: write it like 45m, 12h, 30d or 2w")


def timeout(text: str) -> float:
    """In seconds, unless it has a unit."""
    try:
        return seconds(text if text.rstrip()[-1:].isalpha() else f"{text}s")
    except UsageError:
        raise UsageError(f"--timeout is written like 30, 0.5 or 10m, not {text!r}") from None
