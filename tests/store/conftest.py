import pytest

from buildcache.store import Store


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "cache é 缓存 ?#%41") as opened:
        yield opened
