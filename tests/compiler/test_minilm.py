"""Regions and the memory plan on a real transformer."""

from collections import Counter

import onnx
import onnxruntime
import pytest

from tests.support.models import MINILM, QUANTISED, build, check, download, tokens
from tests.support.tasks import tasks_of

pytestmark = pytest.mark.slow

FIXED = {"input_ids": (1, 128)}


@pytest.mark.parametrize("shapes", [FIXED, None], ids=["fixed", "dynamic"])
def test_six_layers_share_kernels_and_an_edit_to_one_stays_in_it(shapes, compiles):
    options = {"partition": "blocks", "weights": "bound", "shapes": shapes, "tolerance": 1e-4}
    built = check(download(MINILM), tokens(), "built", **options)
    # The embeddings, then each layer's attention and its feed-forward network.
    assert sorted(Counter(task.kernel for task in tasks_of(built)).values()) == [1, 6, 6]
    assert len(compiles) == 3

    edited = onnx.load(download(MINILM))
    for node in edited.graph.node:
        if "/layer.3/" in node.name:
            node.op_type = {"Erf": "Tanh", "Softmax": "Sigmoid"}.get(node.op_type, node.op_type)
            if node.op_type == "Sigmoid":
                del node.attribute[:]
    check(edited, tokens(), "built", **options)
    assert len(compiles) == 3 + 2


def test_the_workspace_is_a_small_part_of_the_values_in_it():
    options = {"partition": "nodes", "weights": "bound", "shapes": FIXED, "tolerance": 1e-4}
    [plan] = check(download(MINILM), tokens(), "built", **options)._root.sub_models
    assert 0 < plan.workspace_size <= 0.2 * plan.workspace_values_size


@pytest.mark.parametrize(
    ("partition", "level"), [("blocks", "enable_all"), ("nodes", "disable_all")]
)
def test_a_quantised_model_is_exact_when_the_engine_alone_rounds_the_same_way(partition, level):
    """Fixed shapes and cuts change what is fused, and quantisation magnifies the last bit."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, f"ORT_{level.upper()}"
    )
    options.add_free_dimension_override_by_name("batch_size", 1)
    options.add_free_dimension_override_by_name("sequence_length", 128)
    [expected] = onnxruntime.InferenceSession(download(QUANTISED), options).run(None, tokens())
    built = build(
        download(QUANTISED),
        partition=partition,
        shapes=FIXED,
        engine_options={"graph_optimization_level": level},
    )
    assert (built.run(tokens())["last_hidden_state"] == expected).all()
