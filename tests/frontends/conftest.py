import pytest

import buildcache


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """The current folder. Nothing temporary may be left in it."""
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    yield folder
    assert list(folder.rglob(".buildcache-*")) == []


@pytest.fixture
def session():
    with buildcache.Session() as opened:
        yield opened
