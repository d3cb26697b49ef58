"""Caches a command line: its outputs, and what it printed."""

import json
import os
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from buildcache.artifacts import placing, process, trees
from buildcache.artifacts.command_key import Command, CommandKey, differences
from buildcache.artifacts.files import binding_of, finish
from buildcache.errors import BuildCacheError, CacheFault, ModelError, UsageError
from buildcache.flow.call import Call
from buildcache.flow.publishing import send
from buildcache.report import Report
from buildcache.store import Entry

Words = Iterable[str | os.PathLike[str]]


class CommandResult(NamedTuple):
    returncode: int
    """Negative if a signal ended the command."""
    stdout: bytes
    stderr: bytes
    report: Report


def execute(
    call: Call, arguments: Words, inputs: Words, outputs: Words, env: Words
) -> CommandResult:
    store = call.context.store
    command = _checked(store.folder, arguments, inputs, outputs, env)
    call.context.progress("Reading the inputs")
    key = CommandKey(command, store.folder)
    call.report.fingerprint = key.fingerprint
    result: CommandResult | None
    if key.pipes:
        call.faults.note(f"the command is not cached, since it may read {key.pipes[0]}")
        result = _run(call, command, stdin=True)
    else:
        result = _hit(call, command, key)
    if result is None:
        with call.only_builder_of(key.fingerprint):
            result = _hit(call, command, key) or _fetch(call, command, key)
            result = result or _miss(call, command, key)
    finish(call)
    return result


def output_trees(parts: Mapping[str, str]) -> dict[str, str]:
    """The name of the tree that holds each output, by the output's name."""
    return {name: f"output{n}" for n, name in enumerate(json.loads(parts["outputs"]))}


def _checked(cache: Path, arguments: Words, inputs: Words, outputs: Words, env: Words) -> Command:
    command = Command(
        _words("the command", arguments),
        _words("inputs", inputs),
        {name: Path(os.path.realpath(name)) for name in _words("outputs", outputs)},
        _words("env", env),
    )
    if not command.arguments:
        raise UsageError("there is no command to run")
    if "" in (*command.inputs, *command.outputs):
        raise UsageError("the name of an input or an output is empty")
    for name in command.env:
        if not name or "=" in name:
            raise UsageError("env takes the names of environment variables, without values")
    named = [*command.inputs, *command.outputs]
    for name, output in command.outputs.items():
        placing.check_replaceable(Path(name), cache)
        held = [other for other in named if Path(os.path.realpath(other)).is_relative_to(output)]
        held.remove(name)
        if held:
            raise UsageError(f"the output {name} is or holds {held[0]}, which is also declared")
    return command


def _words(what: str, given: Words) -> list[str]:
    try:
        if not isinstance(given, str | bytes):
            words = [os.fsdecode(word) for word in given]
            if "\0" not in "".join(words):
                return words
    except TypeError:
        pass
    raise UsageError(f"{what} must be a list of strings or paths")


def _hit(call: Call, command: Command, key: CommandKey) -> CommandResult | None:
    store, result = call.context.store, None
    if call.damaged or not call.faults.may_read:
        return None
    with call.faults.contained():
        if entry := store.entry(key.fingerprint):
            call.damaged = entry.fingerprint  # until it has been restored
            stdout, stderr = (store.read(entry.blobs[role]) for role in ("stdout", "stderr"))
            _restore(call, command, entry, key)
            result = CommandResult(0, stdout, stderr, call.report)
            call.report.kernels_reused = 1
            saved = max(entry.build_seconds - (time.perf_counter() - call.started), 0.0)
            store.record_hit(binding_of(entry), seconds_saved=saved)
    if result is not None:
        call.context.progress("")
        process.echo(result.stdout, sys.stdout)
        process.echo(result.stderr, sys.stderr)
    return result


def _restore(call: Call, command: Command, entry: Entry, key: CommandKey) -> None:
    """No output is touched until all have been verified."""
    store = call.context.store
    call.context.progress("Restoring")
    with ExitStack() as stack:
        ready = {}
        for name, tree in output_trees(key.parts).items():
            members, target = trees.stored_members(store, entry, tree), command.outputs[name]
            if target.is_dir() and members[0].has_content:
                raise ModelError(f"cannot write {name}: it is a folder, and the output is a file")
            ready[target] = stack.enter_context(placing.staged(store, entry, tree, members, target))
        for target, new in ready.items():
            placing.merge(new, target, overwrite=True)


def _fetch(call: Call, command: Command, key: CommandKey) -> CommandResult | None:
    if not call.fetch(lambda remote: remote.fetch(call.context.store, key.fingerprint)):
        return None
    call.damaged = None
    return _hit(call, command, key)


def _miss(call: Call, command: Command, key: CommandKey) -> CommandResult:
    context, faults = call.context, call.faults
    call.report.reasons = list(faults.causes) or _reasons(call, key)
    if not faults.may_write:
        if faults.may_read and not context.read_only:
            faults.note(f"the cache folder {context.store.folder} cannot be written")
        return _run(call, command)
    with ExitStack() as hidden:
        # With the old outputs out of sight, whatever is there afterwards is the command's.
        try:
            for output in command.outputs.values():
                hidden.enter_context(placing.set_aside(output))
        except OSError as error:
            hidden.close()
            faults.note(f"the command is not cached: cannot move {output} aside: {error.strerror}")
            return _run(call, command)
        started = time.perf_counter()
        result = _run(call, command)
        if result.returncode == 0:
            _store(call, command, key, result, time.perf_counter() - started)
    return result


def _reasons(call: Call, key: CommandKey) -> list[str]:
    with suppress(CacheFault):  # Another entry's damage is not this command's concern.
        for entry in call.context.store.similar(key.parts["structure"], key.program.name):
            if entry.kind == "command":
                return differences(entry.parts, key.parts)
    return ["no similar command is in the cache"]


def _run(call: Call, command: Command, *, stdin: bool = False) -> CommandResult:
    call.context.progress("")  # The command has the terminal now.
    call.report.outcome, call.report.kernels_compiled = "uncached", 1
    return CommandResult(*process.run(command.arguments, stdin=stdin), call.report)


def _store(
    call: Call, command: Command, key: CommandKey, result: CommandResult, seconds: float
) -> None:
    context, faults, store = call.context, call.faults, call.context.store
    context.progress("Storing")
    try:
        members = _written(command, key, store.folder)
    except (BuildCacheError, OSError) as error:
        faults.note(f"the command's result is not stored: {error}")
        return
    with faults.contained():
        with store.writer() as writer:
            blobs = {"stdout": writer.put_bytes(result.stdout)}
            blobs["stderr"] = writer.put_bytes(result.stderr)
            for name, tree in output_trees(key.parts).items():
                blobs |= trees.put(writer, tree, command.outputs[name], members[name])
            entry = Entry(
                key.fingerprint, "command", key.program.name, key.parts, blobs, (), seconds
            )
            writer.publish(entry, binding=binding_of(entry))
        call.report.outcome = "built"
        store.count("misses")
        send(context, faults, entry.fingerprint)


def _written(command: Command, key: CommandKey, cache: Path) -> dict[str, list[trees.Member]]:
    """The members of each output, if the run is one that the key describes."""
    for name, output in command.outputs.items():
        if not output.exists():
            raise ModelError(f"it did not write the output {name}")
    if changes := key.changes_in(CommandKey(command, cache)):
        raise ModelError(f"{changes[0]} while it ran (a file that it writes must be an output)")
    return {name: trees.scan(output) for name, output in command.outputs.items()}
