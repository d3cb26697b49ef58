"""GE's table of L2 read modes, for a plan in which memory is always reused."""

from buildcache.engines import ReadMode
from buildcache.formats.root_pb2 import Argument

_NEAR = 5


def read_mode(segment: int, next_read: int | None) -> ReadMode:
    """`next_read` is the number of tasks until the value is read again, or None if it never is."""
    if segment in (Argument.INPUTS, Argument.WEIGHTS):
        return ReadMode.NOT_NEED_WRITEBACK
    # Variables and outputs outlive the run.
    if segment in (Argument.VARIABLES, Argument.OUTPUTS):
        return ReadMode.READ_LAST
    # The plan knows no distances between visits to memory that the engine allocates.
    if segment == Argument.ENGINE:
        return ReadMode.NOT_NEED_WRITEBACK if next_read is None else ReadMode.READ_LAST
    if next_read is None or next_read > _NEAR:
        return ReadMode.READ_INVALID
    return ReadMode.READ_LAST
