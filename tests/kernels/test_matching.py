"""The matcher, on its own and through the tiers."""

import itertools
import random

import pytest

from buildcache.kernels.descriptor import KernelDescriptor, best_match
from tests.support import models
from tests.support.models import build, check, parse

ANY = (0, None)


def kernel(*ranges, family="f"):
    return KernelDescriptor(family, (tuple(r if isinstance(r, tuple) else (r, r) for r in ranges),))


UNKNOWN_RANK = KernelDescriptor("f", (None,))


def test_a_range_must_fit_its_own_dimension_and_not_another():
    stored = kernel((1, 10), (100, 200))
    assert stored.serves(kernel((2, 5), (150, 160)))
    assert not stored.serves(kernel((150, 160), (2, 5)))
    assert not stored.serves(kernel((2, 5), (2, 5)))


def test_any_range_can_be_open_at_the_top():
    stored = kernel((32, None))
    assert all(stored.serves(kernel(size)) for size in (32, 40, 1 << 40, (64, None)))
    assert not any(stored.serves(kernel(size)) for size in (31, (16, None)))
    assert not kernel((32, 1 << 40)).serves(stored)


def test_a_range_from_one_does_not_hold_zero():
    assert not kernel((1, None)).serves(kernel(0))
    assert kernel(ANY).serves(kernel(0))


def test_both_bounds_are_inclusive():
    assert [size for size in range(20) if kernel((4, 15)).serves(kernel(size))] == [*range(4, 16)]


def test_only_an_unknown_rank_serves_other_ranks():
    assert all(map(UNKNOWN_RANK.serves, (kernel(), kernel(3, ANY), UNKNOWN_RANK)))
    assert not any(map(kernel(ANY).serves, (kernel(), kernel(3, 3), UNKNOWN_RANK)))
    assert not UNKNOWN_RANK.serves(kernel(3, family="g"))
    assert not UNKNOWN_RANK.serves(KernelDescriptor("f", (None, None)))


def test_the_most_specific_match_wins_whichever_came_first():
    narrowing = [UNKNOWN_RANK, kernel(ANY), kernel((4, None)), kernel((4, 15)), kernel(8)]
    for count in range(1, len(narrowing) + 1):
        for candidates in itertools.permutations(narrowing[:count]):
            assert best_match(kernel(8), candidates) == narrowing[count - 1]


def random_descriptor(rng):
    def bounds():
        low = rng.randint(0, 3)
        return low, rng.choice([None, None, low, rng.randint(low, 3)])

    def shape():
        return None if rng.random() < 0.2 else tuple(bounds() for _ in range(rng.randint(0, 2)))

    return KernelDescriptor(rng.choice("fg"), (shape(), shape()))


def allowed(shape):
    """Every shape, among sizes and ranks that go one beyond what a bound can name."""
    if shape is None:
        return {sizes for rank in range(4) for sizes in itertools.product(range(5), repeat=rank)}
    return set(itertools.product(*(range(a, 5 if b is None else b + 1) for a, b in shape)))


def is_valid(stored, request):
    pairs = zip(request.shapes, stored.shapes, strict=True)
    return stored.family == request.family and all(allowed(r) <= allowed(s) for r, s in pairs)


@pytest.mark.parametrize("seed", range(10))
def test_a_match_is_never_invalid_never_missed_and_never_wider_than_it_need_be(seed):
    rng, matched = random.Random(seed), 0
    candidates = [random_descriptor(rng) for _ in range(60)]
    for request in (random_descriptor(rng) for _ in range(60)):
        assert KernelDescriptor.decode(request.encode()) == request
        valid = [one for one in candidates if is_valid(one, request)]
        match = best_match(request, candidates)
        assert match in (valid or [None])
        assert not any(one != match and is_valid(match, one) for one in valid)
        matched += match is not None
    assert matched


def softmax(shape):
    return parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Softmax(x) }}")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "iree"])
def test_a_dynamic_kernel_serves_a_static_model_and_never_the_reverse(engine, compiles):
    options = {"partition": "nodes", "session": {"engine": engine}}
    check(softmax("2, 8"), {"x": models.random(2, 8)}, "built", **options)
    check(softmax("n, 8"), {"x": models.random(3, 8)}, "built", **options)
    check(softmax("5, 8"), {"x": models.random(5, 8)}, "relinked", **options)
    assert len(compiles) == 2


def test_a_gear_gets_a_kernel_of_its_own_shapes(compiles):
    build(softmax("n, 8"))
    check(softmax("n, 8"), {"x": models.random(5, 8)}, "built", shapes={"x": (5, 8)})
    assert len(compiles) == 2
