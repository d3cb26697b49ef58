"""Prints pip constraints that hold each dependency to the oldest version that we allow."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [project["optional-dependencies"][name] for name in ("openvino", "iree", "remote")]
for listed in (project["dependencies"], *extras):
    for name, floor in re.findall(r"([\w-]+)>=([\d.]+)", " ".join(listed)):
        print(f"{name}=={floor}")
