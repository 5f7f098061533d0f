"""An example as bytes. Its sequences mostly start alike, so each keeps only the tokens that it adds."""

import pickle
from dataclasses import replace

import numpy as np

from frictive.data.chat.tokens import common_prefix
from frictive.data.example import Example, TokenSequence


def packed(example: Example) -> bytes:
    sequences = {}
    previous = np.zeros(0, np.int32)
    for name, sequence in example.sequences.items():
        shared = common_prefix(previous, sequence.tokens)
        added = sequence.tokens[shared:].astype(np.int32).tobytes()
        scored = np.packbits(sequence.scored.astype(bool)).tobytes()
        sequences[name] = vars(sequence) | {"tokens": (shared, added), "scored": scored}
        previous = sequence.tokens
    return pickle.dumps((replace(example, sequences={}), sequences))


def unpacked(stored: bytes) -> Example:
    example, sequences = pickle.loads(stored)
    tokens = np.zeros(0, np.int32)
    for name, fields in sequences.items():
        shared, added = fields["tokens"]
        tokens = np.concatenate([tokens[:shared], np.frombuffer(added, np.int32)])
        scored = np.unpackbits(np.frombuffer(fields["scored"], np.uint8), count=len(tokens)).astype(bool)
        example.sequences[name] = TokenSequence(**fields | {"tokens": tokens, "scored": scored})
    return example
