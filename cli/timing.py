"""The commands about time: bench and wait."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from buildcache.cli import options, parsing, terminal
from buildcache.cli.options import Build, Common, text
from buildcache.cli.terminal import Styled
from buildcache.cli.wording import counted, duration
from buildcache.errors import CacheFault, UsageError


def bench(
    model: options.Model,
    build: Build,
    common: Common,
    rounds: Annotated[str, text("--rounds", "N", "Starts of each kind; by default 5.")] = "5",
) -> None:
    """Time starts with and without the cache, and say whether it pays.

    Each start is a new process. Your cache is neither read nor changed.

    \b
    Examples:
      buildcache bench model.onnx
      buildcache bench model.onnx --engine openvino --rounds 9
    """
    from buildcache.inspection import bench

    if not (rounds.strip().isdecimal() and 0 < int(rounds[:9]) <= 1000):
        raise UsageError(f"--rounds is a whole number from 1 to 1000, not {rounds!r}")
    with terminal.Progress() as progress:
        found = bench.bench(model, build.of_session(), build.of_build(), int(rounds), progress.show)
    common.answer(found, _payoff)


def wait(
    common: Common,
    timeout: Annotated[str | None, text("--timeout", "S", "Give up after S seconds.")] = None,
) -> None:
    """Wait for background builds, as an image build or a CI job must.

    The exit status is 1 if a build failed, or if time ran out.

    \b
    Examples:
      buildcache wait
      buildcache wait --timeout 600
    """
    from buildcache.cache import jobs

    seconds = None if timeout is None else parsing.timeout(timeout)
    with common.store("Waiting for background builds") as store:
        if not jobs.wait(store, seconds):
            left = counted(len(jobs.pending(store)), "background build")
            raise CacheFault(f"{left} did not end within {seconds:g} s")
        if failures := jobs.failures(store):
            raise CacheFault("; ".join(failures))
        warnings = jobs.take_warnings(store)
    for warning in warnings:
        terminal.complain("warning", warning)
    common.answer({"waiting": 0}, lambda _: iter(["no background build is left"]))


def _payoff(found: Mapping[str, Any]) -> Iterator[str]:
    plain, hit = found["plain_seconds"], found["hit_seconds"]
    yield f"no cache     {duration(plain)}"
    yield f"first build  {duration(found['first_build_seconds'])}"
    yield f"hit          {duration(hit)} ({hit / plain:.2f}x)"
    if found["pays"]:
        starts = counted(found["starts_to_pay"], "start")
        yield Styled(
            f"caching pays after {starts}: each hit saves {duration(plain - hit)}", "green"
        )
    else:
        yield Styled("caching does not pay: a hit is no clear gain on no cache", "yellow")
