"""Runs the manual's examples: `python` blocks, and the `$ ` lines of `console` blocks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.manual import examples_of, write_inputs

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
LINK = re.compile(r"\]\((?!https?:|#)([^)#]+)")


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(examples_of, PAGES)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    write_inputs(tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    namespace = {"__name__": "example"}
    for language, text in examples_of(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        else:
            done = subprocess.run(text, shell=True, capture_output=True, text=True)
            assert done.returncode == 0, f"{text}\n{done.stderr}"


def test_every_link_leads_to_a_file():
    links = [page.parent / link for page in PAGES for link in LINK.findall(page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
