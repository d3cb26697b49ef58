"""The remote as a user meets it."""

import pytest

from buildcache.sharing import s3_bucket
from tests.support.command_line import answer, invoke, printed, refusal
from tests.support.mock_s3 import error, throttling
from tests.support.models import mlp, save
from tests.support.stores import flip, run


@pytest.fixture
def model(tmp_path):
    save(mlp(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (error(404, "NoSuchBucket"), "no such bucket"),
        (error(301, "PermanentRedirect"), "AWS_REGION"),
        (error(403, "SignatureDoesNotMatch"), "AWS_SECRET_ACCESS_KEY"),
        (error(400, "ExpiredToken"), "have expired"),
        (error(403, "AccessDenied"), "AccessDenied"),
    ],
)
def test_a_build_warns_once_where_push_and_pull_fail(mock_s3, model, cache, failure, cause):
    mock_s3.interfere, remote = lambda _: failure, ("--remote", mock_s3.url)
    [warning] = invoke("save", model, "--key", "k", *remote).stderr.splitlines()
    lines = [warning, refusal(1, "push", *remote), refusal(1, "pull", *remote)]
    assert all(cause in line and "test-secret" not in line for line in lines)
    assert not any(
        b"test-secret" in path.read_bytes() for path in cache.rglob("*") if path.is_file()
    )


def test_a_load_outlasts_throttling(mock_s3, model, tmp_path, monkeypatch):
    answer("save", model, "--key", "k", "--remote", mock_s3.url)
    monkeypatch.setattr(s3_bucket, "QUICK_SECONDS", 0.1)
    mock_s3.interfere = throttling(0.6)
    loaded = answer("load", "k", "--remote", mock_s3.url, "--cache-dir", tmp_path / "other")
    assert loaded["outcome"] == "hit"


def test_prune_takes_a_remote_only_when_it_is_named(folder, model, monkeypatch):
    monkeypatch.setenv("BUILDCACHE_REMOTE", folder.as_uri())
    answer("run", model)
    answer("prune", "--max-size", "0")
    words = ("prune", "--remote", folder.as_uri(), "--max-size", "0")
    assert printed(*words, "--dry-run").startswith("would remove ")
    assert [entry["name"] for entry in answer(*words)["entries"]] == ["model.onnx"]
    assert answer(*words)["remaining_bytes"] == 0


def test_a_damaged_alias_costs_one_warning_and_is_replaced(folder, model, tmp_path):
    words = ("run", model, "--remote", folder.as_uri(), "--cache-dir")
    invoke(*words, tmp_path / "first")
    flip(next((folder / "aliases").iterdir()), 40)
    [warning] = invoke(*words, tmp_path / "second").stderr.splitlines()
    assert "refused" in warning and invoke(*words, tmp_path / "third").stderr == ""


@pytest.mark.slow
def test_a_hit_from_a_folder_parses_nothing_and_imports_little(folder, model, tmp_path):
    answer("run", model, "--remote", folder.as_uri())
    code = """
        import buildcache
        model = buildcache.Session(folder, remote=sys.argv[2]).build(sys.argv[3])
        print(model.report.outcome, *sys.modules)
    """
    outcome, *modules = run(code, tmp_path / "empty", folder.as_uri(), model).split()
    assert outcome == "hit"
    assert {"onnx", "onnx_ir", "obstore", "sqlalchemy", "alembic"}.isdisjoint(modules)
