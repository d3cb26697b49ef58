"""Format 2. Entries gain notes and graph keys gain settings, both inside their sealed records.

Format 1's records are read as having none, so no row is rewritten, however large the cache.
"""

from alembic import op
from sqlalchemy import Column, Integer, LargeBinary, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "lasting_memos",
        Column("topic", Text, primary_key=True),
        Column("digest", Text, primary_key=True),
        Column("turn", Integer, nullable=False),
        Column("sealed", LargeBinary, nullable=False),
        sqlite_with_rowid=False,
    )
    # Release 1 took digests without the care that file times need, and overstated what it saved.
    op.execute("DELETE FROM memos")
    op.execute("DELETE FROM counters WHERE name = 'seconds_saved'")
