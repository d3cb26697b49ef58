import pytest

import buildcache
from buildcache.store import Store
from tests.support.cases import BUILT, HIT, Built, Worker, build, case, load, problems
from tests.support.stores import MIB, disk_use

CAP = 8 * MIB
"""The weights of sixteen cases."""


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["baked", "bound"])
def test_five_times_the_cap_stays_within_it(cache, weights):
    with buildcache.Session(max_size=CAP) as session:
        in_use = session.build(case(0).source, key="first", weights=weights)
        for seed in range(1, 81):
            one = case(seed)
            one.check(session.build(one.source, weights=weights))
            assert disk_use(cache) <= 1.1 * CAP
        assert disk_use(cache) > 0.6 * CAP
        with pytest.raises(buildcache.CacheMiss):
            session.load("first")
        case(0).check(in_use)
    assert problems(cache) == ()


@pytest.mark.slow
def test_processes_that_evict_each_others_entries_stay_right(cache):
    cases = [case(seed) for seed in range(24)]

    def work(start):
        return [build(one, max_size=CAP) for one in cases[start:] + cases[:start]]

    for worker in [Worker(work, start) for start in (0, 1, 6, 12)]:
        assert "uncached" not in {Built(*each).outcome for each in worker.result()}
    assert disk_use(cache) <= 1.1 * CAP and problems(cache) == ()
    assert not (cache / "damaged").exists()


@pytest.mark.slow
def test_what_is_pinned_or_used_outlives_the_rest(cache):
    pinned, used, unused = case(0), case(1), case(2)
    build(pinned, max_size=CAP, pin=True)
    build(used, max_size=CAP)
    build(unused, max_size=CAP)
    for seed in range(3, 20):
        build(case(seed), max_size=CAP)
        assert load(used, max_size=CAP) == HIT
    assert load(pinned, max_size=CAP) == HIT and build(unused, max_size=CAP) == BUILT
    with Store(cache) as store:
        store.prune(max_size=0)
        assert {listed.keys for listed in store.listing()} == {(pinned.key,)}
        [model] = (each.entry for each in store.listing() if each.entry.kind == "model")
        store.unpin(model.fingerprint)
        store.prune(max_size=0)
    assert disk_use(cache) < MIB // 2


def test_what_cannot_fit_runs_uncached_or_fails_to_save_and_evicts_nothing(cache):
    small, too_large = case(0), case(1, width=1024)
    build(small, max_size=4 * MIB)
    outcome, _, [warning] = build(too_large, max_size=4 * MIB)
    assert outcome == "uncached" and "raise max_size" in warning
    with pytest.raises(buildcache.CacheFault, match="nothing was saved: no room"):
        build(too_large, max_size=4 * MIB, pin=True)
    assert build(small, max_size=4 * MIB) == HIT and disk_use(cache) < 4 * MIB
