"""Runs the manual's examples: `python` blocks, and the `$ ` lines of `console` blocks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models import mlp, save

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLE = re.compile(r"^```(python|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)", re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:|#)([^)#]+)")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    folder = tmp_path / "work"
    save(mlp(), folder / "model.onnx")
    save(mlp(seed=1), folder / "tuned.onnx")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    namespace = {"__name__": "example"}
    for language, text in EXAMPLE.findall(page.read_text()):
        if language == "python":
            exec(compile(text, page.name, "exec"), namespace)
            continue
        for command in COMMAND.findall(text):
            done = subprocess.run(command, shell=True, capture_output=True, text=True)
            assert done.returncode == 0, f"{command}\n{done.stderr}"


def test_every_link_leads_to_a_file():
    links = [page.parent / link for page in PAGES for link in LINK.findall(page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
