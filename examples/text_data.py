"""Reads a text as one token a character."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from examples import files

BUNDLED = Path(__file__).parent / "data" / "shakespeare.txt"


class Text(NamedTuple):
    """Int32 tokens, with the last 10% held out. Token `i` stands for `alphabet[i]`."""

    train: np.ndarray
    validation: np.ndarray
    alphabet: str


def load(path: str | None) -> Text:
    """Reads the file at `path`, or the bundled Shakespeare given `None`."""
    text = files.read_text(BUNDLED if path is None else path, "--text")
    alphabet = "".join(sorted(set(text)))
    token_of = {character: token for token, character in enumerate(alphabet)}
    tokens = np.fromiter(map(token_of.__getitem__, text), np.int32, len(text))
    split = len(tokens) * 9 // 10
    return Text(tokens[:split], tokens[split:], alphabet)
