"""Sorts a session's packs into those that suit an engine and those that do not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from buildcache.engines import Engine
from buildcache.kernels.machine import refusals

if TYPE_CHECKING:
    from buildcache.sharing import Pack


def usable_packs(packs: Sequence[Pack], engine: Engine) -> tuple[list[Pack], list[str]]:
    """The packs to search, in order, and why each of the others is skipped."""
    usable, skipped = [], []
    for pack in packs:
        each = [refusals(parts, engine, building=True) for parts in pack.made_for]
        if nearest := min(each, key=len, default=["it is empty"]):
            skipped.append(f"pack {pack.path.name} is skipped ({'; '.join(nearest)})")
        else:
            usable.append(pack)
    return usable, skipped
