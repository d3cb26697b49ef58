import pytest

from buildcache.store import Store
from tests.support.mock_s3 import certificate, mock_s3  # noqa: F401
from tests.support.s3 import s3, s3_server  # noqa: F401


@pytest.fixture
def ours(tmp_path):
    with Store(tmp_path / "ours") as store:
        yield store


@pytest.fixture
def theirs(tmp_path):
    with Store(tmp_path / "theirs") as store:
        yield store


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "remote é 缓存 ?#%"


@pytest.fixture(params=["file", pytest.param("s3", marks=pytest.mark.slow)])
def url(request, folder):
    return request.getfixturevalue("s3").url if request.param == "s3" else folder.as_uri()
