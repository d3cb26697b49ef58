"""Every error that buildcache raises. A message is one line that names the cause."""


class BuildCacheError(Exception):
    """The base of all buildcache errors."""


class UsageError(BuildCacheError, ValueError):
    """An option or argument that cannot be right, whatever the model or the cache holds."""


class ModelError(BuildCacheError):
    """A model, bundle or other file that is missing, damaged or of the wrong kind."""


class GraphError(BuildCacheError, ValueError):
    """A graph edit or query that was refused. The graph is unchanged."""


class InputError(BuildCacheError, ValueError):
    """Inputs that the model does not accept."""


class EngineError(BuildCacheError):
    """An engine is not installed, or failed to compile or run, with its own diagnosis."""


class CacheMiss(BuildCacheError):
    """What was asked for is not in the cache, and may not or cannot be compiled."""


class CacheFault(BuildCacheError):
    """The cache or its remote is damaged, full, unreachable or from a newer release."""


class BuildCacheWarning(UserWarning):
    """The cache could not help, but the result is right."""
