"""The first schema."""

from typing import Any

from alembic import op
from sqlalchemy import Column, Float, Integer, LargeBinary, PrimaryKeyConstraint, Text

revision = "0001"
down_revision = None


def _table(name: str, key: list[str], rowid: bool = True, /, **types: Any) -> None:
    columns = [Column(column, kind, nullable=False) for column, kind in types.items()]
    constraints = [PrimaryKeyConstraint(*key)] if key else []
    op.create_table(name, *columns, *constraints, sqlite_with_rowid=rowid)


def upgrade() -> None:
    _table(
        "entries",
        ["fingerprint"],
        fingerprint=Text,
        structure=Text,
        name=Text,
        pinned=Integer,
        created=Integer,
        last_used=Integer,
        hits=Integer,
        sealed=LargeBinary,
    )
    op.create_index("entries_by_structure", "entries", ["structure", "last_used"])
    op.create_index("entries_by_name", "entries", ["name", "last_used"])
    op.create_index("entries_by_use", "entries", ["pinned", "last_used"])

    _table(
        "bindings",
        [],
        source=Text,
        request=Text,
        fingerprint=Text,
        main_file=Text,
        last_used=Integer,
        sealed=LargeBinary,
    )
    op.create_index(
        "bindings_by_source", "bindings", ["source", "request", "fingerprint"], unique=True
    )
    op.create_index("bindings_by_use", "bindings", ["source", "last_used"])
    op.create_index("bindings_by_main_file", "bindings", ["main_file", "request"])
    op.create_index("bindings_by_entry", "bindings", ["fingerprint"])

    _table("graph_keys", ["digest"], False, digest=Text, source=Text, sealed=LargeBinary)
    op.create_index("graph_keys_by_source", "graph_keys", ["source"])

    _table("kernels", ["digest"], digest=Text, family=Text, ranged=Integer, sealed=LargeBinary)
    op.create_index("kernels_by_family", "kernels", ["family", "ranged"])

    _table("blobs", ["id"], id=Text, size=Integer, manifest=LargeBinary)
    _table("chunks", ["digest"], digest=Text, data=LargeBinary)

    _table("links", ["parent", "child"], False, parent=Text, child=Text)
    op.create_index("links_by_child", "links", ["child"])

    _table(
        "files", ["name"], False, name=Text, blob=Text, tag=Text, size=Integer, last_used=Integer
    )
    op.create_index("files_by_blob", "files", ["blob", "tag"])

    _table("counters", ["name"], False, name=Text, value=Float)
    _table("memos", ["digest"], digest=Text, sealed=LargeBinary)
