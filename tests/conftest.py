import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for name in [name for name in os.environ if name.startswith("BUILDCACHE_")]:
    del os.environ[name]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """A cache folder that does not exist yet. It is the default too, so the user's is never used."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("BUILDCACHE_DIR", str(folder))
    return folder
