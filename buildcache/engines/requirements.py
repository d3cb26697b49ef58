"""What compiled code needs of a machine. The same type says what a machine offers."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from buildcache.engines import cpu
from buildcache.errors import some

_PLATFORM = "platform"


class Requirements(NamedTuple):
    """As text: `x86-64-v4 avx512_vnni nchwc=16 platform=linux-x86_64`."""

    features: frozenset[str]
    """What the CPU must have, at least."""
    equal: Mapping[str, str]
    """What must be just so, such as a layout's block, a device or a driver."""

    @classmethod
    def of(cls, features: Iterable[str], **equal: str) -> "Requirements":
        """For code that runs on this system and architecture."""
        equal[_PLATFORM] = f"{sys.platform}-{os.uname().machine}"
        words = {name: "_".join(value.split()) for name, value in equal.items()}
        return cls(frozenset(features), words)

    @classmethod
    def native(cls, **equal: str) -> "Requirements":
        """All that this machine offers, which is what code made with -march=native needs."""
        return cls.of(cpu.features(), **equal)

    @classmethod
    def at_level(cls, level: str | None = None, **equal: str) -> "Requirements":
        """For code made for a level, by default this machine's. Other CPUs have no levels."""
        if not cpu.is_x86():
            return cls.native(**equal)
        return cls.of(cpu.LEVELS.get(level or cpu.level_of(cpu.features()), ()), **equal)

    @classmethod
    def parse(cls, text: str) -> "Requirements | None":
        """None for any other text, such as an exact target."""
        words = text.split()
        equal = dict(word.split("=", 1) for word in words if "=" in word)
        named = (cpu.LEVELS.get(word, [word]) for word in words if "=" not in word)
        return cls(frozenset().union(*named), equal) if _PLATFORM in equal else None

    def __str__(self) -> str:
        extras = sorted(self.features.difference(cpu.LEVELS.get(self.level, ())))
        pairs = [f"{name}={value}" for name, value in sorted(self.equal.items())]
        return " ".join([self.level, *extras, *pairs]).lstrip()

    @property
    def level(self) -> str:
        return cpu.level_of(self.features)

    @property
    def rank(self) -> tuple[str, int]:
        """Greater for code that makes more of a machine."""
        return self.level, len(self.features) + len(self.equal)

    def unmet(self, offered: "Requirements") -> str | None:
        """Why code with these requirements cannot run on a machine, if it cannot."""
        differing = [name for name in self.equal if offered.equal.get(name) != self.equal[name]]
        lacking = self.features - offered.features
        if lacking and _PLATFORM not in differing:
            level = f"it needs {self.level}, and " if self.level > offered.level else ""
            return f"{level}this machine lacks {some_features(lacking)}"
        if not differing:
            return None
        name = _PLATFORM if _PLATFORM in differing else differing[0]
        here = offered.equal.get(name, "none")
        return f"it needs {name} {self.equal[name]}, and this machine has {here}"


def some_features(features: Iterable[str]) -> str:
    """A few names, the well-known ones first."""
    return some(sorted(features, key=lambda name: (not name.startswith("avx"), len(name), name)))
