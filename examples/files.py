"""Reads texts, makes folders, and writes files that are either whole or absent."""

import io
import json
import os
import unicodedata
from pathlib import Path

from examples.errors import UserError


def read_text(path: str | Path, flag: str) -> str:
    """Returns the text of the Unicode file that `flag` named."""
    file = Path(path).expanduser()
    try:
        content = file.read_bytes()
        # JSON's reader tells UTF-8 from UTF-16, by the byte order mark if there is one.
        text = io.StringIO(content.decode(json.detect_encoding(content)), None).read()
    except OSError as error:
        raise UserError(
            f"Cannot read {file}: {error.strerror}. Give {flag} a UTF-8 text file."
        ) from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{file} is not UTF-8 ({error.reason} on line {line}, at byte "
            f'{error.start}). Save it again as UTF-8, which Excel calls "CSV UTF-8".'
        ) from error
    if not text:
        raise UserError(f"{file} is empty. Give {flag} a file with some text in it.")
    return unicodedata.normalize("NFC", text)


def make_folder(path: str | Path, flag: str) -> Path:
    """Makes the folder that `flag` named, so that a bad one fails before any work."""
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot use {folder} as a folder: {error.strerror}. Choose another {flag}."
        ) from error
    return folder


def write_whole(path: Path, content: bytes) -> None:
    """Replaces `path` in one move, so that a kill never leaves half of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
