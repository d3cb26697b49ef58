import re
import shutil
import sqlite3

import pytest
from alembic.script import ScriptDirectory

from buildcache import migrations
from buildcache.errors import CacheFault
from buildcache.store import NewerStore, Store, budget, index, links, schema, unpacked
from tests.store.kit import add, data_of, fingerprint, fork, run, snapshot, sql, wait

STATEMENTS = {
    f"{module.__name__.rpartition('.')[2]}.{name}": value
    for module in (index, links, budget, unpacked)
    for name, value in vars(module).items()
    if isinstance(value, str) and re.match(r"\s*(SELECT|INSERT|UPDATE|DELETE) ", value)
}
# These read the table of unpacked files whole, and run only when a file is added or evicted.
SCANS = {"budget._FILE_BYTES", "budget._OLDEST_FILES", "links._FILES"}


def connect():
    return sqlite3.connect(":memory:", isolation_level=None)


@pytest.fixture(scope="module")
def migrated():
    migrations.upgrade(connection := connect())
    return connection


@pytest.mark.parametrize("name", STATEMENTS)
def test_plain_sql_fits_the_schema_and_uses_indexes(migrated, name):
    statement = STATEMENTS[name]
    count = len(set(re.findall(r"\?\d", statement))) or statement.count("?")
    plan = migrated.execute(f"EXPLAIN QUERY PLAN {statement}", [""] * count).fetchall()
    slow = [step for *_, step in plan if re.search("^SCAN|TEMP B-TREE FOR ORDER", step)]
    assert bool(slow) == (name in SCANS), plan


def test_a_new_database_equals_a_migrated_one(migrated):
    def definitions(connection):
        query = "SELECT name, sql FROM sqlite_master WHERE name != 'alembic_version'"
        return dict(connection.execute(query)), [
            *connection.execute("SELECT * FROM alembic_version")
        ]

    schema.create_tables(created := connect())
    assert definitions(created) == definitions(migrated)


def test_the_list_of_revisions_is_alembics():
    scripts = ScriptDirectory(migrations.SCRIPTS).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == migrations.REVISIONS


def test_a_first_write_does_not_import_alembic(tmp_path):
    code = "Store(folder).count('misses'); print('alembic' in sys.modules)"
    assert run(code, tmp_path / "cache") == "False"


def test_processes_upgrade_an_older_store_together(store, tmp_path, monkeypatch):
    add(store, "a", b"kept")
    scripts = shutil.copytree(migrations.SCRIPTS, tmp_path / "100% scripts")
    (scripts / "versions/next.py").write_text(
        "from alembic import op\n"
        f"revision, down_revision = 'next', {migrations.REVISIONS[-1]!r}\n"
        "def upgrade(): op.execute('CREATE TABLE added (x)')\n"
    )
    monkeypatch.setattr(migrations, "SCRIPTS", str(scripts))
    monkeypatch.setattr(migrations, "REVISIONS", (*migrations.REVISIONS, "next"))
    with pytest.raises(CacheFault, match="needs upgrading"):
        Store(store.folder, read_only=True).entry("a")
    children = [fork(store.entry, "a") for _ in range(4)]
    assert list(map(wait, children)) == [0] * 4
    assert sql(store, "SELECT * FROM alembic_version") == [("next",)]
    assert data_of(store, "a") == b"kept"


@pytest.mark.parametrize("ending", ["database.close()", "os._exit(0)"])
def test_a_newer_store_is_refused_and_untouched(store, ending):
    blob = add(store, "a", key="k")
    store.close()
    run(
        f"""
        import sqlite3
        database = sqlite3.connect(folder / "cache.db", isolation_level=None)
        database.execute("UPDATE alembic_version SET version_num = 'future'")
        {ending}
        """,
        store.folder,
    )

    def contents():  # Any reader rebuilds the index of a WAL that was left behind.
        return {
            path: each for path, each in snapshot(store.folder).items() if path.suffix != ".db-shm"
        }

    before = contents()
    for action in (
        lambda: store.entry(fingerprint("a")),
        lambda: store.unpacked(blob),
        lambda: store.lock("name").__enter__(),
        lambda: add(store, "b"),
        lambda: store.verify(repair=True),
        store.recover,
        store.prune,
        store.stats,
    ):
        with pytest.raises(NewerStore, match="newer release"):
            action()
    store.count("faults")
    store.close()
    assert contents() == before
