"""Rank sentences by their likeness to the first, with MiniLM. The second run is a hit.

Needs: pip install huggingface-hub "tokenizers<1"
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import buildcache

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The model takes a minute to start.",
    "Bananas are rich in potassium.",
    "Loading the network is slow after every restart.",
]


def embed(sentences: list[str]) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    encoded = tokenizer.encode_batch(sentences)
    mask = np.array([one.attention_mask for one in encoded])

    with buildcache.Session() as session:
        model = session.build(hf_hub_download(REPOSITORY, "onnx/model.onnx"), key="minilm")
    print(f"{model.report.outcome} in {model.report.seconds:.2f} s")

    outputs = model.run(
        {
            "input_ids": [one.ids for one in encoded],
            "attention_mask": mask,
            "token_type_ids": [one.type_ids for one in encoded],
        }
    )
    pooled = (outputs["last_hidden_state"] * mask[..., None]).sum(axis=1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


if __name__ == "__main__":
    sentences = sys.argv[1:] or SENTENCES
    vectors = embed(sentences)
    for likeness, sentence in sorted(zip(vectors @ vectors[0], sentences, strict=True))[::-1]:
        print(f"{likeness:5.2f}  {sentence}")
