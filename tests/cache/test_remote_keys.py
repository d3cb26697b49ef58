"""A remote's graph key moves when a call moves it here or saves it, and never otherwise."""

import itertools

import pytest

import buildcache
from tests.support.cases import build, case, load

OLD, NEW = (case(seed, 16)._replace(key="k") for seed in (1, 2))


@pytest.fixture
def remote(tmp_path):
    (tmp_path / "remote").mkdir()
    return {"remote": (tmp_path / "remote").as_uri()}


@pytest.fixture
def fleet_loads(tmp_path, remote):
    numbers = itertools.count()
    return lambda one: load(one, tmp_path / f"fresh{next(numbers)}", **remote)


def test_a_hit_that_moves_the_key_here_moves_it_there(cache, remote, fleet_loads):
    for one, outcome in ((OLD, "built"), (NEW, "built"), (OLD, "hit")):
        assert build(one, cache, **remote).outcome == outcome
        fleet_loads(one)


def test_a_machine_that_is_behind_does_not_roll_the_key_back(cache, tmp_path, remote, fleet_loads):
    build(OLD, cache, **remote)
    build(NEW, tmp_path / "ahead", **remote)
    with buildcache.Session(cache, **remote) as behind:
        behind.build(OLD.source, key="k")
        behind.load("k")
        behind.build(OLD.source, weights="bound")
        behind.build(OLD.source, key="k", compile="always")
        behind.build(OLD.source, key="another", pin=True)
    fleet_loads(NEW)


def test_saving_moves_it_even_if_it_stays_where_it_was_here(cache, tmp_path, remote, fleet_loads):
    build(OLD, cache, **remote)
    build(NEW, tmp_path / "ahead", **remote)
    build(OLD, cache, pin=True, **remote)
    fleet_loads(OLD)
