import pytest

from buildcache.store import Store
from tests.s3 import s3, s3_server  # noqa: F401


@pytest.fixture
def ours(tmp_path):
    with Store(tmp_path / "ours") as store:
        yield store


@pytest.fixture
def theirs(tmp_path):
    with Store(tmp_path / "theirs") as store:
        yield store
