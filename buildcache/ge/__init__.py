"""The Graph Engine's session interface and option names, on buildcache's engines."""

from buildcache.ge.session import Session

__all__ = ["Session"]
