"""Works out what a run did to its outputs, from how they were before and after it.

Nothing is moved or locked while a command runs, so other processes may write there too.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildcache.cache import FileDigests
from buildcache.frontends import trees
from buildcache.frontends.command import first_uses, snapshots
from buildcache.frontends.command.command import Output, Unknowable
from buildcache.frontends.command.naming import Naming, stem
from buildcache.frontends.command.neighbours import Neighbour, lineage
from buildcache.frontends.command.process import Ended
from buildcache.frontends.command.restoring import ABSENT, Conditions, state_of
from buildcache.frontends.command.snapshots import Snapshot

_ADVICE = "(name its files as outputs, and not their folder)"


@dataclass
class Run:
    outputs: Sequence[Output]
    naming: Naming
    before: Snapshot
    after: Snapshot
    uses: Mapping[str, str]
    """The first use of each old file."""
    ended: Ended
    neighbours: Sequence[Neighbour]


class Effects:
    """Raises Unknowable unless the files that the command wrote are all of its own making.

    Args:
        recurs: Tells whether an earlier run of the command left these very files too.
    """

    def __init__(
        self, run: Run, digests: FileDigests, recurs: Callable[[dict[str, str]], bool]
    ) -> None:
        self._run, self._digests = run, digests
        before, after = run.before, run.after
        leaves = snapshots.leaves(after)
        self._left = [label for label in leaves if before.get(label) == after[label]]
        changed = [label for label in leaves if before.get(label) != after[label]]
        self._written = self._without_neighbours(changed)
        self._removed = [label for label in before if label not in after]
        kept = {*self._written, *(str(up) for one in self._written for up in Path(one).parents)}
        self.nodes = {
            label: node for label, node in after.items() if label in kept or not node.member.path
        }
        """What to store, by label."""
        self._check_outputs(kept)
        if doubtful := self._doubtful():
            states = {label: state_of(label, digests) for label in doubtful}
            if not recurs(states):
                raise Unknowable(f"another process may have written {doubtful[0]} {_ADVICE}")
        self._check_old_files()

    def members(self, output: Output) -> list[trees.Member]:
        return [node.member for node in self.nodes.values() if node.output == output]

    def conditions(self) -> Conditions:
        run, naming = self._run, self._run.naming
        clears = naming.clears or bool(self._removed and not run.neighbours)
        # A command that picks its own files may have skipped some, as being up to date.
        picks = not all(map(naming.implies, self._written))
        needed = [
            label
            for label in self._left
            if label not in self.nodes
            and (picks or clears or naming.names(label) or label in run.uses)
        ]
        links = (one for one in self.nodes.items() if one[1].member.kind == trees.LINK)
        targets = (os.path.normpath(Path(label).parent / to.member.target) for label, to in links)
        ours = set(map(os.path.abspath, self.nodes))
        needed += [target for target in targets if os.path.abspath(target) not in ours]
        needs = {label: state_of(label, self._digests) for label in needed}
        needs |= dict.fromkeys(naming.appends.difference(run.before), ABSENT)
        through = {
            label: node.link == run.before[label].link
            for label, node in self.nodes.items()
            if label in run.before and run.before[label].link
        }
        return Conditions(needs, through, clears)

    def _without_neighbours(self, changed: list[str]) -> list[str]:
        run = self._run
        # A command that this one started works for it, and one that started this one is waiting.
        others = [
            one
            for one in run.neighbours
            if run.ended.process not in one.lineage and not _started_us(one)
        ]
        if not others:
            return changed
        theirs = {path for one in others for path in one.files}
        ours = set(files_named(run.outputs, run.naming))
        their_stems, our_stems = set(map(stem, theirs)), set(map(stem, ours))

        def is_ours(label: str) -> bool:
            real = run.after[label].real
            we, they = real in ours, real in theirs
            if not (we or they):
                we, they = stem(real) in our_stems, stem(real) in their_stems
            if we == they or (they and run.naming.names(label)):
                raise Unknowable(f"another command ran meanwhile and may have written {label}")
            return we

        return list(filter(is_ours, changed))

    def _check_outputs(self, kept: set[str]) -> None:
        for output in self._run.outputs:
            root = str(Path(output.name))
            node = self.nodes.get(root)
            stays_empty = node and node.member.kind == trees.FOLDER and root in self._left
            if root not in kept and not stays_empty:
                raise Unknowable(f"it did not write the output {output.name}")
        for label, node in self.nodes.items():
            if not node.member.kind:
                raise Unknowable(f"{label} is neither a regular file, a folder nor a link")

    def _surplus(self) -> int | None:
        """By how many bytes the command's writes exceed its new files, if the system counts."""
        sizes = {node.inode: node.size for node in self.nodes.values()}
        wrote = self._run.ended.bytes_written
        return None if wrote is None else wrote - sum(sizes.values())

    def _doubtful(self) -> list[str]:
        """The new files that may be the work of a process that is not a neighbour."""
        naming, surplus = self._run.naming, self._surplus()
        unnamed = [label for label in self._written if not naming.names(label)]
        if surplus is not None and surplus < 0:
            return unnamed
        if not (naming.labels or self._left):  # Nothing suggests that the folder is shared.
            return []
        unproven = (label for label in unnamed if surplus != 0 or not self.nodes[label].size)
        return [label for label in unproven if not naming.implies(label)]

    def _check_old_files(self) -> None:
        run = self._run
        old = {node.inode: label for label, node in run.before.items() if node.size}
        wrote_too_little = bool(run.ended.bytes_written) and (self._surplus() or 0) < 0
        for label in (*self._written, *self._removed):
            use, node = run.uses.get(label), self.nodes.get(label)
            if use == first_uses.UNSEEN:
                raise Unknowable(f"whether it read the old {label} cannot be seen: remove it first")
            same = old.get(node.inode) if node and node.member.has_content else None
            use_of_same = run.uses.get(same or "")
            if (
                use == first_uses.READ
                or (label in run.naming.appends and label in run.before)
                or (same and use_of_same is None)  # It was only touched or moved.
                or (same and use_of_same == first_uses.WRITTEN and wrote_too_little)
            ):
                raise Unknowable(f"it built on the old {label}: remove that first")


def files_named(outputs: Iterable[Output], naming: Naming) -> list[str]:
    """The real paths of the outputs, and of what the command names in them."""
    return [*(str(one.real) for one in outputs), *map(os.path.realpath, naming.labels)]


def _started_us(other: Neighbour) -> bool:
    return other.lineage[0] in list(lineage())[1:]
