"""The `buildcache` command. See docs/commands.md.

Commands import the library inside their bodies, so that each pays only for what it uses.
"""

import io
import sys

from buildcache.cli.app import app as _app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    _app(prog_name="buildcache")
