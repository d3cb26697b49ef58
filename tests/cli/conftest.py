import numpy as np
import pytest

from tests.support.models import mlp, random, save


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """The current folder, with a model, a fine-tune of it, and inputs for both."""
    folder = tmp_path / "work"
    save(mlp(), folder / "model.onnx")
    save(mlp(seed=1), folder / "tuned.onnx")
    np.savez(folder / "in.npz", x=random(3, 16))
    monkeypatch.chdir(folder)
    return folder
