"""A persistent build cache for ML models: compile once, load in every later process."""

from buildcache.errors import BuildCacheError, BuildCacheWarning, CacheMiss

__version__ = "1.0.0"
__all__ = ["BuildCacheError", "BuildCacheWarning", "CacheMiss"]
