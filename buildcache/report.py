"""What a build or a load did."""

from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Report:
    outcome: str = "hit"
    """"hit", "relinked", "built", "deferred", "delegated" or "uncached". More may be added."""
    kernels_compiled: int = 0
    """Runs of the engine's compiler, including those that later shapes caused."""
    kernels_reused: int = 0
    """Tasks whose kernel was already there."""
    reasons: list[str] = field(default_factory=list)
    """Why it was not a hit."""
    fingerprint: str = ""
    seconds: float = 0.0
