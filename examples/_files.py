"""Writing a file so that it is either whole or absent."""

import os
from pathlib import Path

from examples._errors import UserError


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
