"""Samples contenders in turn, so that a machine's drift falls on all of them alike."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

Contender = Callable[[], float]
Samples = dict[str, list[float]]

_UNITS = {"s": 1, "ms": 1e3, "µs": 1e6, "MB": 1e-6}


@dataclass
class Bench:
    folder: Path
    rounds: int
    only: str = ""
    charted: dict[str, list[float]] = field(default_factory=dict)
    """Seconds with no cache, with the peer's own cache, and with ours."""

    def wants(self, title: str) -> bool:
        return self.only.lower() in title.lower()

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def sample(self, contenders: Mapping[str, Contender], rounds: int | None = None) -> Samples:
        samples: Samples = {name: [] for name in contenders}
        order = random.Random(0)
        for _ in range(rounds or self.rounds):
            for name in order.sample(list(contenders), len(contenders)):
                samples[name].append(contenders[name]())
        return samples

    def chart(self, title: str, *samples: Sequence[float]) -> None:
        self.charted[title] = [statistics.median(each) for each in samples]

    def report(
        self, title: str, samples: Samples, unit: str, against: Mapping[str, str] | None = None
    ) -> None:
        """Print a table. `against` gives each row its peer, which is otherwise the first row."""
        first, *others = samples
        against = dict.fromkeys(others, first) if against is None else against
        print(f"\n| {title} | Median, {unit} | Range | Ratio | Against |\n|---|--:|--:|--:|---|")
        for name, values in samples.items():
            low, middle, high = (
                _figure(pick(values) * _UNITS[unit]) for pick in (min, statistics.median, max)
            )
            peer = against.get(name, "")
            ratio = peer and f"{_ratio(values, samples[peer]):.2f}x"
            print(f"| {name} | {middle} | {low}–{high} | {ratio} | {peer} |", flush=True)


def _ratio(samples: Sequence[float], peers: Sequence[float]) -> float:
    """Taken within each round, where the machine has had the least time to drift."""
    return statistics.median(ours / theirs for ours, theirs in zip(samples, peers, strict=True))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def python(*arguments: object) -> list[str]:
    return [sys.executable, *map(str, arguments)]


def run(command: Sequence[object]) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)
