"""Turns the league's raw data into the files that its jobs read.

    python -m benchmarks.prepare --league_data=league --corpus=corpus.txt
    python -m benchmarks.prepare --league_data=league --qm9=qm9pack/data

docs/benchmarks.md says where the raw data comes from.
"""

import ast
import csv
import hashlib
import io
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from examples import cli, files
from examples.errors import UserError

VOCABULARY = 8192
# The text is cut into pieces of this many characters, and one in 64 is held out.
_PIECE, _HELD_OUT = 16_384, 64
_ELEMENTS = {"H": 1, "C": 6, "N": 7, "O": 8, "F": 9}
_MOST_ATOMS = 29


def corpus(path: str) -> dict[str, np.ndarray]:
    import sentencepiece

    text = files.read_text(path, "--corpus")
    pieces = [text[i : i + _PIECE] for i in range(0, len(text), _PIECE)]
    if len(pieces) < _HELD_OUT:
        raise UserError(f"{path} is too short. Give --corpus a text of 1 MiB or more.")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for x in pieces[1::8] for line in x.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tokens = [np.array(tokenizer.encode(piece), np.uint16) for piece in pieces]
    train = [x for i, x in enumerate(tokens) if i % _HELD_OUT]
    return {
        "train": np.concatenate(train),
        "validation": np.concatenate(tokens[::_HELD_OUT]),
    }


def qm9(folder: str) -> dict[str, np.ndarray]:
    parts = sorted(Path(folder).expanduser().glob("qm9_part*.csv"))
    if not parts:
        raise UserError(f"{folder} holds no qm9_part*.csv. Give --qm9 qm9pack's data.")
    elements, positions, gaps = [], [], []
    for file in parts:
        with file.open(encoding="utf-8-sig", newline="") as lines:
            rows = csv.DictReader(lines)
            try:
                for row in rows:
                    atoms = [_ELEMENTS[x] for x in ast.literal_eval(row["Elements"])]
                    spare = (0, _MOST_ATOMS - len(atoms))
                    elements.append(np.pad(atoms, spare))
                    xyz = ast.literal_eval(row["XYZ_Ang"])
                    positions.append(np.pad(xyz, [spare, (0, 0)]))
                    gaps.append(float(row["HOMO_LUMO_gap_au"]))
            except (KeyError, ValueError, SyntaxError, TypeError) as error:
                raise UserError(
                    f"Line {rows.line_num} of {file} is not as qm9pack has it: "
                    f"{error!r}."
                ) from error
    return {
        "elements": np.array(elements, np.uint8),
        "positions": np.array(positions, np.float16),
        "gaps": np.array(gaps, np.float32),
    }


def define_flags() -> None:
    flags.DEFINE_string("league_data", None, "The folder to write to.", required=True)
    flags.DEFINE_string("corpus", None, "A text for the language models.")
    flags.DEFINE_string("qm9", None, "The folder of qm9pack's CSV files.")


def main() -> None:
    if not (flags.FLAGS.corpus or flags.FLAGS.qm9):
        raise UserError("Give --corpus, --qm9 or both.")
    folder = files.make_folder(flags.FLAGS.league_data, "--league_data")
    for name, convert in {"corpus": corpus, "qm9": qm9}.items():
        if source := flags.FLAGS[name].value:
            path = folder / f"{name}.npz"
            arrays: dict[str, Any] = convert(source)
            archive = io.BytesIO()
            np.savez(archive, **arrays)
            files.write_whole(path, archive.getvalue())
            digest = hashlib.sha256(b"".join(x.tobytes() for x in arrays.values()))
            print(f"Wrote {path}. Its arrays' SHA-256 is {digest.hexdigest()}.")


if __name__ == "__main__":
    cli.run(define_flags, main)
