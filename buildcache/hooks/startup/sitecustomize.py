"""`buildcache wrap` puts this folder on PYTHONPATH, so every Python that it starts runs this.

That may be any version, with or without buildcache. Nothing is imported until a host is.
"""

import os
import sys


class _FirstHost:
    waiting = True

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if not self.waiting or name not in ("onnxruntime", "openvino", "torch", "jax"):
            return None
        self.waiting = False
        if "BUILDCACHE_WRAP" not in os.environ:  # as in buildcache's own workers
            return None
        try:
            from importlib.util import find_spec

            from buildcache.hooks import install_for_wrap
        except Exception:
            return None
        install_for_wrap()
        return find_spec(name)


def _start():  # type: ignore[no-untyped-def]
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    if sys.version_info >= (3, 11):  # noqa: UP036
        sys.meta_path.insert(0, _FirstHost())
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the one that this file hides
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()  # type: ignore[no-untyped-call]
