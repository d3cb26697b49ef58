"""Caches a command line: its outputs, and what it printed."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from buildcache.cache import Cache, Call, Contents, Key, Made, Recipe, Stored
from buildcache.digests import digest
from buildcache.errors import BuildCacheError, CacheFault, CacheMiss
from buildcache.frontends import trees
from buildcache.frontends.command import process, release_1, snapshots
from buildcache.frontends.command.arguments import STANDARD_INPUT, possible_paths
from buildcache.frontends.command.command import Command, Unknowable, Words, checked
from buildcache.frontends.command.effects import Effects, Run, files_named
from buildcache.frontends.command.first_uses import first_uses
from buildcache.frontends.command.key import CommandKey, structure
from buildcache.frontends.command.launchers import LAUNCHERS
from buildcache.frontends.command.naming import Naming
from buildcache.frontends.command.neighbours import Neighbour, announced
from buildcache.frontends.command.programs import find_program
from buildcache.frontends.command.restoring import CONDITIONS, Conditions, Restoration, tree_name
from buildcache.report import Report
from buildcache.store import Entry

if TYPE_CHECKING:
    from buildcache.store.writer import Writer


class CommandResult(NamedTuple):
    returncode: int
    """Negative if a signal ended the command."""
    stdout: bytes
    stderr: bytes
    report: Report


def execute(
    cache: Cache, arguments: Words, inputs: Words, outputs: Words, env: Words
) -> CommandResult:
    command = checked(cache.store.folder, arguments, inputs, outputs, env)
    with Call(cache) as call:
        cache.progress("Reading the inputs")
        recipe = CommandRecipe(call, command)
        try:
            return call.obtain(recipe)
        except Unknowable as cause:
            if call.compile == "never":
                raise CacheMiss(f"compiling is forbidden, and {cause}") from None
            call.report.reasons = [str(cause)]
            call.faults.note(f"the command is not cached, since {cause}")
        return call.put(recipe, recipe.run(stdin=True))


class CommandRecipe(Recipe[CommandResult]):
    kind = "command"

    def __init__(self, call: Call, command: Command) -> None:
        self._call, self._command, self._store = call, command, call.cache.store
        self._program = find_program(command.arguments[0])
        self._restorations: dict[str, Restoration] = {}

    @cached_property
    def _seen(self) -> CommandKey:
        return CommandKey(self._command, self._program, self._store.folder, self._call.digests)

    @cached_property
    def _naming(self) -> Naming:
        return Naming(self._command.outputs, self._seen.programs)

    @cached_property
    def _is_hopeless(self) -> bool:
        """Whether it can be neither found nor stored, so that hashing would be in vain."""
        if self._call.faults.may_write or self._call.compile == "never":
            return False
        wanted = structure(self._command)
        with suppress(CacheFault):
            similar = self._store.similar(wanted, "") if self._call.faults.may_read else []
            return not any(entry.parts.get("structure") == wanted for entry in similar)
        return False

    def key(self) -> Key:
        if self._is_hopeless:
            return Key(self.kind, self._program.name, {"structure": structure(self._command)})
        return Key(self.kind, self._program.name, self._seen.parts, self._seen.formerly)

    def shortcut(self) -> Made[CommandResult] | None:
        names_stdin = not STANDARD_INPUT.isdisjoint(possible_paths(self._command.arguments))
        return self.run(stdin=names_stdin) if self._is_hopeless else None

    def refusals(self, entry: Entry) -> list[str]:
        if release_1.stored_it(entry) and (fault := self._release1_fault(entry)):
            return [f"builder: release 1 stored it, and {fault}"]
        if self._store.entry(entry.fingerprint) is None:  # It is asked again once it is here.
            return []
        restoration = Restoration(self._store, entry, self._command.outputs)
        self._restorations[entry.fingerprint] = restoration
        obstacle = restoration.obstacle(self._call.digests, self._naming.labels)
        return [f"outputs: {obstacle}"] if obstacle else []

    def load(self, stored: Stored) -> CommandResult | None:
        if (restoration := self._restorations.get(stored.entry.fingerprint)) is None:
            return None
        result = CommandResult(0, stored.read("stdout"), stored.read("stderr"), self._call.report)
        self._call.cache.progress("Restoring")
        items = restoration.items.values()
        with ExitStack() as stack:
            with suppress(OSError):  # Others then take it for any other process.
                files, drafts = [str(it.target) for it in items], [str(it.draft) for it in items]
                self._announce(stack, files, drafts)
            restoration.carry_out()
        self._call.report.kernels_reused = 1
        self._call.cache.progress("")
        process.echo(result.stdout, sys.stdout)
        process.echo(result.stderr, sys.stderr)
        return result

    def make(self, scratch: Callable[[], Path]) -> Made[CommandResult]:
        if not self._call.stores:
            return self.run()
        outputs = self._command.outputs
        with ExitStack() as stack:
            try:
                neighbours = self._announce(stack, files_named(outputs, self._naming))
            except OSError as error:
                raise Unknowable(f"the cache folder cannot be written: {error.strerror}") from None
            before = snapshots.take(outputs)
            snapshots.let_the_clock_tick(before)
            with first_uses(label for label, node in before.items() if node.size) as uses:
                ended = self._run(stdin=False)
            made = self._made(ended)
            if ended.status != 0:
                return made
            try:
                if changed := self._seen.change():
                    raise Unknowable(
                        f"{changed} changed while it ran (a file that it writes must be an output)"
                    )
                after = snapshots.take(outputs, before)
                run = Run(outputs, self._naming, before, after, uses, ended, neighbours())
                effects = Effects(run, self._call.digests, self._recurs)
                return made._replace(put=partial(self._put, ended, effects, effects.conditions()))
            except (Unknowable, BuildCacheError, OSError) as error:
                cause = str(error)
        self._call.faults.note(f"the command's result is not stored: {cause}")
        return made

    def run(self, *, stdin: bool = False) -> Made[CommandResult]:
        return self._made(self._run(stdin=stdin))

    def difference(self, part: str, nearest: Stored) -> str | None:
        if release_1.stored_it(nearest.entry) and part in ("program", "target", "builder"):
            return "builder: release 1 stored it, with less in its key" if part == "builder" else ""
        return "arguments: changed" if part == "structure" else None

    def _run(self, *, stdin: bool) -> process.Ended:
        self._call.cache.progress("")  # The command has the terminal now.
        return process.run(self._command.arguments, stdin=stdin)

    def _made(self, ended: process.Ended) -> Made[CommandResult]:
        result = CommandResult(ended.status, ended.stdout, ended.stderr, self._call.report)
        return Made(result, plain_seconds=ended.seconds)

    def _announce(
        self, stack: ExitStack, files: Sequence[str], drafts: Sequence[str] = ()
    ) -> Callable[[], list[Neighbour]]:
        outputs = [str(output.real) for output in self._command.outputs]
        if not (outputs and self._call.faults.may_write):
            return list
        return stack.enter_context(announced(self._store.folder, Neighbour(outputs, files, drafts)))

    def _recurs(self, states: dict[str, str]) -> bool:
        name = f"wrote:{digest(structure(self._command))}"
        earlier = self._store.recall(name)
        self._store.remember(name, digest(states))
        return earlier == digest(states)

    def _release1_fault(self, entry: Entry) -> str | None:
        if entry.name in LAUNCHERS:
            return release_1.known_fault(entry)
        if entry.name == "ln":
            return "it holds a copy in place of a link"
        for name, tree in output_trees(entry.parts).items():
            files = [
                name + role[len(tree) :] for role in entry.blobs if role.startswith(f"{tree}/")
            ]
            for label in map(os.path.normpath, files) if files[1:] or self._naming.labels else ():
                if not self._naming.implies(label):
                    return f"another process may have written {label}"
        return None

    def _put(
        self, ended: process.Ended, effects: Effects, conditions: Conditions, writer: Writer
    ) -> Contents:
        blobs = {"stdout": writer.put_bytes(ended.stdout), "stderr": writer.put_bytes(ended.stderr)}
        if any(conditions):
            blobs[CONDITIONS] = writer.put_bytes(json.dumps(conditions).encode())
        for number, output in enumerate(self._command.outputs):
            blobs |= trees.put(writer, tree_name(number), output.place, effects.members(output))
        for label, node in effects.nodes.items():
            if node.member.has_content and (trees.stamp(Path(label)) or ())[2:] != node.times:
                raise CacheFault(f"cannot store {label}: it changed after the command ended")
        return Contents(blobs)


def output_trees(parts: Mapping[str, str]) -> dict[str, str]:
    """The name of the tree that holds each output, by the output's name."""
    return {name: tree_name(n) for n, name in enumerate(json.loads(parts["outputs"]))}
