"""Rank sentences by their likeness to the first, with sentence-transformers and one more line.

The first run compiles, and the second is a hit.

Needs: pip install ".[torch]" sentence-transformers, and a C++ compiler for the first run
"""

import sys

from sentence_transformers import SentenceTransformer

import buildcache.torch

SENTENCES = [
    "The model takes a minute to start.",
    "Bananas are rich in potassium.",
    "Loading the network is slow after every restart.",
]

encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
encoder[0].model = buildcache.torch.compile(encoder[0].model)  # the one line

sentences = sys.argv[1:] or SENTENCES
vectors = encoder.encode(sentences, normalize_embeddings=True)
print(encoder[0].model.report.outcome)
for likeness, sentence in sorted(zip(vectors @ vectors[0], sentences, strict=True))[::-1]:
    print(f"{likeness:5.2f}  {sentence}")
