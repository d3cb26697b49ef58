"""Small PyTorch models, and ways to run them. A compile is slow, so many tests share each."""

import os
import subprocess
import sys
import types
from pathlib import Path

import torch
from torch import nn

from tests.support.processes import answer_of

SCALE = 2.0
SHIFT = torch.linspace(0, 1, 4)
ROOT = Path(__file__).parents[2]


def finish(x):
    return x + SHIFT


class Net(nn.Module):
    """Its result depends on one thing of each kind that a program can change."""

    power = 2

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 4)
        self.norm, self.act, self.drop = nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.5)
        self.register_buffer("offset", torch.randn(4))
        self.plain = torch.randn(4)
        self.gain, self.order = 0.5, [3, 2, 1, 0]
        self.config = types.SimpleNamespace(clip=50.0, names={"result": "scores"})
        self.eval()

    def forward(self, x, bias=0.25):
        hidden = self.drop(self.act(self.norm(self.first(x))))
        y = self.last(hidden) * self.gain * SCALE + self.offset - self.plain + bias
        y = y[:, self.order] ** self.power / float(os.environ.get("NET_DIVISOR", "3"))
        y = finish(y * torch.tensor([1.0, 2.0, 3.0, 4.0])).clamp(max=self.config.clip)
        return {self.config.names["result"]: y, "best": (y.argmax(-1), "label")}


def batch(seed=0, rows=3):
    return torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))


class Encoder(nn.Module):
    """Tokens and a mask, of any length up to 32. Its Python branches on that length."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.mix = nn.Embedding(50, 8), nn.Linear(8, 8)
        self.places = nn.Parameter(torch.randn(32, 8))
        self.eval()

    def forward(self, ids, mask, scale=1.0):
        length = ids.shape[1]
        hidden = self.mix(self.words(ids) + self.places[:length]).tanh() * mask[..., None]
        if length > 20:
            hidden = -hidden
        return hidden.sum(1) * scale / length, length


def tokens(rows, length):
    generator = torch.Generator().manual_seed(100 * rows + length)
    ids = torch.randint(0, 50, (rows, length), generator=generator)
    return ids, (torch.arange(length) <= length * 0.7).long().repeat(rows, 1)


def assert_same(got, expected):
    """For results that hold text and objects too. Unlike torch's own, it imports nothing."""
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (got.dtype, got.shape, got.device) == (
            expected.dtype,
            expected.shape,
            expected.device,
        )
        assert torch.allclose(got, expected, 1e-4, 1e-4, equal_nan=True), (got, expected)
    elif isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(got, expected, strict=True):
            assert_same(one, other)
    elif hasattr(expected, "__dict__") and not isinstance(expected, type):
        assert_same(vars(got), vars(expected))
    else:
        assert got == expected


_PROGRAM = """
import json, sys, warnings
import torch
import buildcache.torch
from tests.support.torch_models import *

torch.set_grad_enabled(False)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", buildcache.BuildCacheWarning)
    exec(sys.argv[1])
print(json.dumps({
    **vars(fast.report),
    "warnings": [str(w.message) for w in caught if w.category is buildcache.BuildCacheWarning],
    "modules": list(sys.modules),
}))
"""
RUN_NET = """
model = Net()
fast = buildcache.torch.compile(model)
for seed in range(3):
    assert_same(fast(batch(seed)), model(batch(seed)))
"""


def start(code, cache, *, launcher=(), **env):
    """Run code that leaves a callable in `fast`, in a new process."""
    return subprocess.Popen(
        [*launcher, sys.executable, "-c", _PROGRAM, code],
        env={**os.environ, "BUILDCACHE_DIR": str(cache), **env},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def outcome_of(process):
    return answer_of(process, timeout=900)
