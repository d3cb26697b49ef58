"""Installs buildcache, and leaves alone the build of onnxruntime that is there, such as the GPU's.

    python install_beside.py [EXTRA...]

To pip those builds are other packages, so `pip install .` would write onnxruntime over them.
"""

import re
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent
EXTRAS = ("iree", "openvino", "remote", "torch")  # The others' packages ask for onnxruntime too.


def main(extras: list[str]) -> None:
    if unknown := sorted({*extras} - {*EXTRAS}):
        sys.exit(f"there is no extra {unknown[0]!r} here: choose from {', '.join(EXTRAS)}")
    if find_spec("onnxruntime") is None:
        sys.exit("no build of onnxruntime is installed: install yours first, or run pip install .")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = [one for one in project["dependencies"] if not re.match(r"onnxruntime(?![\w-])", one)]
    wanted += [one for extra in extras for one in project["optional-dependencies"][extra]]
    for arguments in (wanted, ["--no-deps", str(ROOT)]):
        if status := subprocess.call([sys.executable, "-m", "pip", "install", *arguments]):
            sys.exit(status)


if __name__ == "__main__":
    main(sys.argv[1:])
