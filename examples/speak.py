"""Give piper-tts, unchanged, a cached onnxruntime: python speak.py "Some text." out.wav

Needs: pip install huggingface-hub piper-tts
"""

import sys
import wave

import piper.voice
from huggingface_hub import hf_hub_download

from buildcache import onnxruntime

REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

# In a program of your own, change its import instead.
piper.voice.onnxruntime = onnxruntime

text, target = sys.argv[1:]
voice = piper.PiperVoice.load(
    hf_hub_download(REPOSITORY, VOICE), hf_hub_download(REPOSITORY, f"{VOICE}.json")
)
print(f"{voice.session.report.outcome} in {voice.session.report.seconds:.2f} s")
with wave.open(target, "wb") as sound:
    voice.synthesize_wav(text, sound, piper.SynthesisConfig(noise_scale=0, noise_w_scale=0))
