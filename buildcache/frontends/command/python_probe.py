"""Prints the files that decide what a Python program does. It imports none of them.

The command's own interpreter runs this text, so it keeps to what Python 3.7 has.
"""

import sys

if __name__ == "__main__" and sys.path[:1] == [""]:
    del sys.path[0]  # The user's modules must not stand in for those below.

import os
import re
from importlib.util import find_spec

MAX_FILES = 20_000

_IMPORT = re.compile(
    r"(?:^|[;:])[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import|import[ \t]+([\w., \t]+))"
    r"""|(?:import_module|__import__|run_module)\(\s*['"](\w+)""",
    re.MULTILINE,
)


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _imports(text: str) -> "list[str]":
    listed = ",".join(map("".join, _IMPORT.findall(text.replace("\\\n", " "))))
    return re.findall(r"(?:^|,)\s*(\w+)", listed)


def _records(folder: str) -> "list[str]":
    names = sorted(os.listdir(folder)) if os.access(folder + "/", os.R_OK) else []
    paths = (os.path.join(folder, n, "RECORD") for n in names if n.endswith(".dist-info"))
    return list(filter(os.path.isfile, paths))


def _is_installed(path: str, records: "list[str]") -> bool:
    """Whether a RECORD, which has a digest of each of its files, stands for a module."""
    folder, name = os.path.split(path)
    beside = [one for one in records if os.path.dirname(os.path.dirname(one)) == folder]
    beside.sort(key=lambda one: name.lower() not in one[len(folder) :].lower())
    line = "\n" + name + ("/" if os.path.isdir(path) else ",")
    return any(line in "\n" + _read(one) for one in beside)


def _code_in(path: str) -> "list[str]":
    found = [path] if os.path.isfile(path) else []
    for folder, inner, names in os.walk(path, followlinks=True):
        inner[:] = sorted(name for name in inner if name.isidentifier() and name != "__pycache__")
        found += [os.path.join(folder, n) for n in sorted(names) if n.endswith((".py", ".so"))]
        if len(found) > MAX_FILES:
            break
    return found


def _places(name: str) -> "list[str]":
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return []
    if spec.submodule_search_locations:
        return list(spec.submodule_search_locations)
    return [spec.origin] if spec.origin and spec.has_location else []


def main(first_folder: str, code: str, *scripts: str) -> None:
    records = [record for folder in sys.path for record in _records(folder)]
    archives = list(filter(os.path.isfile, sys.path))
    standard = os.path.dirname(os.__file__)
    sys.path[:0] = [first_folder] if first_folder else []
    sys.path += [os.path.dirname(os.path.realpath(script)) for script in scripts]
    files = [path for script in scripts for path in _code_in(script)]
    names = _imports(code) + [name for path in files for name in _imports(_read(path))]
    seen, uses_installed = set(), False
    while names and len(files) <= MAX_FILES:
        name = names.pop()
        if name in seen:
            continue
        seen.add(name)
        for place in _places(name):
            if _is_installed(place, records):
                uses_installed = True
            elif os.path.dirname(place) not in (standard, os.path.join(standard, "lib-dynload")):
                new = _code_in(place)
                files += new
                names += [n for path in new if path[-3:] == ".py" for n in _imports(_read(path))]
    if len(files) > MAX_FILES:
        sys.exit(1)
    print("\n" + ascii(([sys.executable, *archives, *files], records, uses_installed)))


if __name__ == "__main__":
    main(*sys.argv[1:])
