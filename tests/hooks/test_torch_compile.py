"""torch.compile under `wrap`. Each start has an empty folder of torch's own, unless it says so."""

import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.hosts import counts, damage, engines, plain, wrapped

pytestmark = pytest.mark.slow

START = """
    import json, sys, torch
    from torch._dynamo.utils import counters
    torch.manual_seed(0)
    compilers = []
    started = lambda event, given: event == "subprocess.Popen" and "++" in str(given[0])
    sys.addaudithook(lambda *event: started(*event) and compilers.append(1))
    def finish(values):
        print(json.dumps([values, counters["inductor"]["fxgraph_cache_miss"], bool(compilers)]))
"""
TRAINING = f"""{START}
    class Net(torch.nn.Linear):
        def forward(self, x):
            x = super().forward(x).tanh()
            torch._dynamo.graph_break()
            return x.sin().sum()
    net = Net(4, 4)
    fast, optimiser = COMPILE(net), torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(2):
        optimiser.zero_grad(), fast(torch.ones(2, 4)).backward(), optimiser.step()
    finish(net.weight.tolist())
"""
STEP = TRAINING.replace("COMPILE", "torch.compile")


@pytest.fixture
def own(tmp_path):
    # Precompiled headers and probes would cost more than these few kernels do.
    return lambda: {
        "TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=tmp_path),
        "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
        "ATEN_CPU_CAPABILITY": "default",
        "TORCHINDUCTOR_VEC_ISA_OK": "0",
    }


def test_a_training_step_with_a_graph_break_is_compiled_once(cache, tmp_path, own, full):
    remote, first = {"BUILDCACHE_REMOTE": (tmp_path / "remote").as_uri()}, own()
    weights, graphs, _ = wrapped(STEP, **first, **remote).value
    assert graphs == 4 and engines() == {("torch.compile", "torch")}
    shutil.rmtree(cache)
    assert wrapped(STEP, **own(), **remote).value == [weights, 0, False]
    assert counts("torch.compile")[2] == 0
    if full:
        assert plain(STEP, **own()).value == [weights, graphs, True]


def test_damage_is_repaired_here_and_in_torchs_own_folder(cache, own):
    program = f"""{START}
    @torch.compile(dynamic=True)
    def scaled(x):
        return x * 3 + 1
    finish(scaled(torch.ones(int(sys.argv[1]))).sum().item())
    """
    same = own()
    assert wrapped(program, 5, **same).value == [20, 1, True]
    damage(cache, Path(same["TORCHINDUCTOR_CACHE_DIR"]))
    assert wrapped(program, 5, warnings=1, **same).value == [20, 1, True]
    assert wrapped(program, 7, **same).value == [28, 0, False]


def test_another_instruction_set_shares_nothing(own, full):
    if not full:
        pytest.skip("runs with --full")
    program = f"{START}\n    finish(torch.compile(torch.exp)(torch.zeros(64)).sum().item())"
    assert wrapped(program, **own()).value == [64, 1, True]
    assert wrapped(program, **own() | {"ATEN_CPU_CAPABILITY": "avx2"}).value == [64, 1, True]
    assert "forbidden" in wrapped(program.replace("exp", "cos"), compile="never", status=1).stderr


def test_what_buildcache_torch_delegates_is_served_without_wrap(own, full):
    if not full:
        pytest.skip("runs with --full")
    program = TRAINING.replace("COMPILE", "__import__('buildcache').torch.compile")
    weights, graphs, _ = plain(program, **own()).value
    assert graphs and plain(program, **own()).value == [weights, 0, False]
