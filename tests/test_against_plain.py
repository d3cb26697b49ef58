"""Random models and options give the plain engine's outputs: a sample, or 5,000 with --full."""

from collections import Counter

import pytest

from tests.support.against_plain import verdicts
from tests.support.random_layers import random_layers

SAMPLE = 80


def test_the_sample_has_every_kind_of_layer():
    kinds = {kind for seed in range(SAMPLE) for kind in random_layers(seed).kinds}
    assert {"recurrent", "pool", "resize", "quantised", "narrow", "branch", "loop"} <= kinds


@pytest.mark.slow
def test_a_build_and_a_hit_equal_the_plain_engine(cache, full):
    """One cache serves all the models, so a kernel that matched too widely would show."""
    found = verdicts(cache, 0, 5000 if full else SAMPLE)
    counts = Counter(found.values())
    print(f"{counts['same']} the same, {counts['skipped']} that a plain engine fails")
    faults = [f"seed {seed}: {v}" for seed, v in found.items() if v not in ("same", "skipped")]
    assert not faults, "\n".join(faults)
    assert counts["same"] > len(found) * 0.6
