"""Reads texts with a label each, from a CSV file or from the speeches of a play."""

import collections
import contextlib
import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from examples import files, text_data
from examples.errors import UserError

_FEWEST_ROWS = 10
# Spreadsheets, R, pandas and databases write these where they have no value.
_NO_VALUE = r"#[A-ZÀ-ß/0¡¿]+[!?]|#N/?[ABDV]|(?i:n/a|nan|null|<na>)|NA|None|[-–—?]+"


class Labelled(NamedTuple):
    """`labels` are indices into `classes`."""

    texts: list[str]
    labels: np.ndarray
    classes: list[str]

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows to train on, and a fifth of them held out."""
        rows = np.random.default_rng(0).permutation(len(self.texts))
        return rows[len(rows) // 5 :], rows[: len(rows) // 5]


def from_csv(path: str) -> Labelled:
    """Reads the columns "text" and "label", between commas, semicolons or tabs."""
    rows = list(_rows(path))
    counts = collections.Counter(label for *_, label in rows)
    usual = {_meaning(label): label for label, _ in reversed(counts.most_common())}
    for line, text, label in rows:
        if not text or not label:
            fault = f"no {'label' if text else 'text'}. Fill it in, or delete the row"
        elif re.fullmatch(_NO_VALUE, label):
            fault = (
                f"the label {label!r}, which stands for a missing value. Fill it in, "
                "delete the row, or rename the label if it is a real one"
            )
        elif "\n" in text and counts.keys() & re.split("[,;\t|\n]", text)[1:-1]:
            fault = "a quotation mark that runs on over the next rows. Delete it"
        elif (other := usual[_meaning(label)]) != label:
            fault = (
                f"the label {label!r}, and others have {other!r}. Spell them "
                "alike if they are one label, or rename one if they are two"
            )
        elif counts[label] == 1:
            fault = (
                f"the label {label!r}, which no other row has. If that is part of the "
                "text, put the text in double quotes. If not, add rows or delete it"
            )
        else:
            continue
        raise UserError(f"Line {line} of {path} has {fault}.")
    if len(rows) < _FEWEST_ROWS or len(counts) < 2:
        raise UserError(
            f"{path} has {len(rows)} rows and {len(counts)} different labels. "
            f"It needs at least {_FEWEST_ROWS} rows and 2 labels."
        )
    return _indexed([row[1:] for row in rows])


def speakers(path: str | None, count: int) -> Labelled:
    """Labels each pair of a play's lines with its speaker, for those who speak most."""
    pairs = []
    for speech in files.read_text(path or text_data.BUNDLED, "--text").split("\n\n"):
        speaker, *lines = speech.strip().split("\n")
        for i in range(0, len(lines), 2):
            pairs.append((" ".join(lines[i : i + 2]), speaker.rstrip(":")))
    most = dict(collections.Counter(speaker for _, speaker in pairs).most_common(count))
    return _indexed([pair for pair in pairs if pair[1] in most])


def _rows(path: str) -> Iterator[tuple[int, str, str]]:
    """Yields each row's first line, text and label, without the empty rows."""
    lines = io.StringIO(files.read_text(path, "--text").replace("\ufeff", ""))
    above, header, delimiter = _header(lines, path)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = above + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            # Among more columns, a shift may push only an empty cell past the header.
            if len(cells) > len(header) and any(cells if header[2:] else cells[2:]):
                raise UserError(
                    f"Line {line} of {path} has more cells than its header. Put a text "
                    f"that contains {delimiter!r} in double quotes."
                )
            if {"text", "label"} <= set(names := [cell.lower() for cell in cells]):
                header = names  # Another file was joined on here.
            elif any(cells):
                named = dict(zip(header, cells))
                yield line, named.get("text", ""), named.get("label", "")
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"Line {line} of {path} is not CSV: {error}. Check its quotes."
        ) from error


def _header(lines: Iterator[str], path: str) -> tuple[int, list[str], str]:
    """Reads past any title, and returns the header's line, cells and delimiter."""
    for number, line in enumerate(map(str.lower, lines), 1):
        if "text" in line and "label" in line:
            with contextlib.suppress(csv.Error):  # A title may have no delimiter.
                dialect = csv.Sniffer().sniff(line, ",;\t|")
                cells = [cell.strip() for cell in next(csv.reader([line], dialect))]
                if cells.count("text") == cells.count("label") == 1:
                    return number, cells, dialect.delimiter
    raise UserError(
        f'{path} has no header with one column "text" and one "label". Add such a line '
        "above the rows, with commas, semicolons or tabs between its cells."
    )


def _meaning(label: str) -> str | float:
    """Returns what two spellings of one label share, such as "1" and "1.0"."""
    plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
    is_number = re.fullmatch(r"[+-]?\d+([.,]\d+)?", plain)
    return float(plain.replace(",", ".")) if is_number else plain


def _indexed(pairs: list[tuple[str, str]]) -> Labelled:
    index = {label: i for i, label in enumerate(sorted({label for _, label in pairs}))}
    labels = np.array([index[label] for _, label in pairs], np.int32)
    return Labelled([text for text, _ in pairs], labels, list(index))
