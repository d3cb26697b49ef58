"""Small facts that are worth keeping but can be found out again, so no failure here is raised."""

from contextlib import suppress

from buildcache.errors import CacheFault
from buildcache.store import rows
from buildcache.store.database import BRIEF_WAIT, Database

MAX_MEMOS = 4096
"""Of the passing memos, and of the lasting ones of each topic."""

_MEMO = "SELECT sealed FROM memos WHERE digest = ?"
_SET_MEMO = "INSERT OR REPLACE INTO memos (digest, sealed) VALUES (?, ?)"
_TRIM_MEMOS = "DELETE FROM memos WHERE rowid <= (SELECT max(rowid) FROM memos) - ?"

_RECALL = "SELECT sealed FROM lasting_memos WHERE topic = ? AND digest = ?"
_OF_TOPIC = "SELECT sealed FROM lasting_memos WHERE topic = ? ORDER BY turn"
_FORGET = "DELETE FROM lasting_memos WHERE topic = ? AND digest = ?"
_REMEMBER = """
    INSERT OR REPLACE INTO lasting_memos (topic, digest, turn, sealed)
    SELECT :topic, :digest, coalesce(max(turn), 0) + 1, :sealed
    FROM lasting_memos WHERE topic = :topic"""
_TRIM_TOPIC = """
    DELETE FROM lasting_memos WHERE topic = :topic AND turn <= (
        SELECT turn FROM lasting_memos WHERE topic = :topic
        ORDER BY turn DESC LIMIT 1 OFFSET :kept)"""


class Memos:
    """A lasting memo is named "<topic>:<anything>". Only those of its topic can push it out."""

    database: Database

    def memo(self, name: str) -> str | None:
        with suppress(CacheFault):
            for (sealed,) in self.database.query(_MEMO, (rows.text_digest(name),)):
                stored_name, value = rows.unseal("memos", sealed)
                return str(value) if stored_name == name else None
        return None

    def set_memo(self, name: str, value: str) -> None:
        """Keep a passing memo, if that can be done now, until MAX_MEMOS later ones push it out."""
        with suppress(CacheFault), self.database.transaction(wait=BRIEF_WAIT) as connection:
            connection.execute(_SET_MEMO, (rows.text_digest(name), rows.seal("memos", name, value)))
            connection.execute(_TRIM_MEMOS, (MAX_MEMOS,))

    def remember(self, name: str, value: str) -> None:
        """Keep a lasting memo, if the cache can be written."""
        (topic, digest), sealed = _place(name), rows.seal("lasting_memos", name, value)
        with suppress(CacheFault), self.database.transaction() as connection:
            connection.execute(_REMEMBER, {"topic": topic, "digest": digest, "sealed": sealed})
            connection.execute(_TRIM_TOPIC, {"topic": topic, "kept": MAX_MEMOS})

    def recall(self, name: str) -> str | None:
        return self._lasting(_RECALL, *_place(name)).get(name)

    def remembered(self, prefix: str) -> dict[str, str]:
        """The lasting memos whose names start with a prefix, such as "job:", oldest first."""
        found = self._lasting(_OF_TOPIC, _place(prefix)[0])
        return {name: value for name, value in found.items() if name.startswith(prefix)}

    def forget(self, name: str) -> None:
        if self.recall(name) is not None:
            with suppress(CacheFault), self.database.transaction() as connection:
                connection.execute(_FORGET, _place(name))

    def _lasting(self, sql: str, *parameters: str) -> dict[str, str]:
        with suppress(CacheFault), self.database.snapshot() as connection:
            if connection and self.database.is_current:
                found = connection.execute(sql, parameters).fetchall()
                intact = [sealed for (sealed,) in found if rows.is_sealed("lasting_memos", sealed)]
                return dict(rows.unseal("lasting_memos", sealed) for sealed in intact)
        return {}


def _place(name: str) -> tuple[str, str]:
    topic, colon, _ = name.partition(":")
    return rows.text_digest(topic if colon else "")[:16], rows.text_digest(name)
