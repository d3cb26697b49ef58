import json
import os
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

from tests.support.models import LJSPEECH, download, mlp, save

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(example, *arguments):
    interpreter = sys.executable if example.endswith(".py") else "sh"
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        [interpreter, EXAMPLES / example, *arguments],
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_sentences_are_ranked_by_meaning_and_the_second_run_is_a_hit():
    first, second = (run("embed_sentences.py").splitlines() for _ in range(2))
    assert (first[0].split()[0], second[0].split()[0]) == ("built", "hit")
    assert first[1:] == second[1:]
    assert "Loading the network" in first[2] and "Bananas" in first[3]


def test_piper_speaks_as_it_does_on_plain_onnxruntime(tmp_path):
    import piper

    text, target = "The cache is warm.", tmp_path / "speech.wav"
    config = download((LJSPEECH[0], f"{LJSPEECH[1]}.json"))
    voice = piper.PiperVoice.load(download(LJSPEECH), config)
    [expected] = voice.synthesize(text, piper.SynthesisConfig(noise_scale=0, noise_w_scale=0))
    for outcome in ("built", "hit"):
        assert run("speak.py", text, target).startswith(outcome)
        with wave.open(str(target)) as sound:
            heard = np.frombuffer(sound.readframes(sound.getnframes()), np.int16)
        np.testing.assert_array_equal(heard, expected.audio_int16_array)


def test_a_read_only_copy_serves_a_hit(tmp_path):
    printed = run("serve_read_only.sh", save(mlp(), tmp_path / "model.onnx"), tmp_path)
    report = json.loads(printed[printed.index("{") :])
    assert (report["outcome"], report["kernels_compiled"]) == ("hit", 0)
