"""The main job: build a model once, then load it from the cache in a new process."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

WIDTH, LAYERS = 256, 200
INPUTS = {"x": np.linspace(-1, 1, 4 * WIDTH, dtype=np.float32).reshape(4, WIDTH)}


def write_model(path: Path) -> None:
    """A deep residual network, with random weights."""
    import onnx

    body = [
        f"p{n} = MatMul(h{n}, w{n}) a{n} = Relu(p{n}) s{n} = Add(a{n}, h{n}) "
        f"h{n + 1} = LayerNormalization(s{n}, scale)"
        for n in range(LAYERS)
    ]
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 17]> '
        f"demo (float[batch, {WIDTH}] x) => (float[batch, {WIDTH}] y) "
        f"{{ h0 = Identity(x) {' '.join(body)} y = Identity(h{LAYERS}) }}"
    )
    random = np.random.default_rng(0)
    weights = {f"w{n}": random.standard_normal((WIDTH, WIDTH)) / WIDTH for n in range(LAYERS)}
    for name, array in {**weights, "scale": np.ones(WIDTH)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f4"), name))
    onnx.save(model, path)


def serve(folder: Path) -> None:
    """What a service does at each start."""
    import buildcache

    with buildcache.Session(folder / "cache") as session:
        model = session.build(folder / "model.onnx")
    outputs = model.run(INPUTS)
    print(json.dumps([model.report.outcome, model.report.kernels_compiled, outputs["y"].tolist()]))


def main() -> None:
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "model.onnx"))
        [expected] = onnxruntime.InferenceSession(Path(folder, "model.onnx")).run(None, INPUTS)
        for process in ("first", "second"):
            started = time.perf_counter()
            printed = subprocess.check_output([sys.executable, __file__, folder])
            seconds = time.perf_counter() - started
            outcome, compiled, output = json.loads(printed)
            np.testing.assert_array_equal(np.float32(output), expected)
            print(
                f"{process:6} process: {outcome:5} in {seconds:5.2f} s, kernels compiled: "
                f"{compiled}, outputs equal to plain onnxruntime's"
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(Path(sys.argv[1]))
    else:
        main()
