"""The package as users get it: from a wheel or a git URL, outside the checkout, with no extras."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.models import mlp, save

ROOT = Path(__file__).parents[1]
SOURCES = ("buildcache", "cli", "migrations", "pyproject.toml", "README.md")


def test_a_wheel_and_a_git_url_each_run_the_main_job(tmp_path):
    def run(*command, status=0):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def outcomes(cache):
        command = (tools / "buildcache", "run", model, "--cache-dir", cache, "--json")
        return [json.loads(run(*command).stdout)["outcome"] for _ in range(2)]

    clone, tools = tmp_path / "clone", tmp_path / "venv" / "bin"
    clone.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, clone / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (("init",), ("add", *SOURCES, ":!*.pyc"), (*author, "commit", "-m", "Test")):
        run("git", "-C", clone, *step)
    model = save(mlp(), tmp_path / "model.onnx")

    run(sys.executable, "-m", "build", "--outdir", "dist", clone)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0] for name in packed if ".dist-info/" not in name} == {"buildcache"}
    modules = {
        f"buildcache/{path.relative_to(ROOT)}".replace("buildcache/buildcache/", "buildcache/")
        for name in SOURCES
        for path in (ROOT / name).rglob("*.py")
    }
    assert modules | {"buildcache/py.typed"} <= packed

    run(sys.executable, "-m", "venv", "venv")
    run(tools / "pip", "install", "--no-compile", wheel)
    assert outcomes("from wheel") == ["built", "hit"]
    refusal = run(tools / "buildcache", "run", model, "--engine", "openvino", status=1).stderr
    assert 'pip install ".[openvino]"' in refusal

    run(tools / "pip", "uninstall", "--yes", "buildcache")
    run(tools / "pip", "install", f"git+{clone.as_uri()}")
    assert outcomes("from git") == ["built", "hit"]
    assert "second process: hit" in run(tools / "python", ROOT / "examples" / "demo.py").stdout
