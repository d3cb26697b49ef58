import pytest

from tests.support import faulty_engines


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Installs the faulty engines, and gives the ways that they have compiled in."""
    log = faulty_engines.install(tmp_path / "site", monkeypatch)
    return lambda: log.read_text().split() if log.exists() else []


@pytest.fixture
def notes(cache):
    """Those of the one entry in the cache."""
    from buildcache.store import Store

    def read():
        store = Store(cache)
        try:
            (listed,) = store.listing()
        finally:
            store.close()
        return listed.entry.notes

    return read
