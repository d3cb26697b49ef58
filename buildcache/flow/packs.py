"""Sorts a session's packs into those that suit an engine and those that do not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from buildcache.engines import Engine
from buildcache.keys.fingerprint import differences, machine_parts, suits

if TYPE_CHECKING:
    from buildcache.sharing import Pack


def usable_packs(packs: Sequence[Pack], engine: Engine) -> tuple[list[Pack], list[str]]:
    """The packs to search, in order, and why each of the others is skipped."""
    usable, skipped = [], []
    for pack in packs:
        if any(suits(parts, engine) for parts in pack.made_for):
            usable.append(pack)
            continue
        changes = [differences(parts, machine_parts(engine)) for parts in pack.made_for]
        nearest = min(changes, key=len, default=["it is empty"])
        skipped.append(f"pack {pack.path.name} is skipped ({'; '.join(nearest)})")
    return usable, skipped
