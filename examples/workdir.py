"""Claims a workdir for one config and one run at a time, and keeps its checkpoints."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

import kfac_lite
from examples import cli, devices, files
from examples.errors import UserError

# Raise this when the files' layout, or the meaning of a checkpoint, changes.
FORMAT = 1
MANIFEST = "run.json"
_ELSEWHERE = "Choose another --workdir."
_OURS = ("comparison.*", "reconstructions.png", "laplace.md", "laplace.png")


@contextlib.contextmanager
def claim(path: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Holds `path` for a run with these settings, or refuses it without touching it."""
    with contextlib.ExitStack() as stack:
        claimed = False
        try:
            if devices.is_primary():
                _lock(files.make_folder(path, "--workdir"), stack)
                _check_or_create(path, {"format": FORMAT, **settings})
                claimed = True
        finally:
            # The other hosts wait here, and stop too if the first one does.
            claimed = bool(multihost_utils.broadcast_one_to_all(np.int32(claimed)))
        if not claimed:
            raise UserError(f"The first host refused {path}; its output says why.")
        if not (path / MANIFEST).exists():
            raise UserError(f"--workdir={path} must be a folder that all hosts share.")
        yield


def _lock(path: Path, stack: contextlib.ExitStack) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"Another run is using {path}. {_ELSEWHERE}") from None
    except OSError:
        pass  # Some network file systems have no locks.


def _check_or_create(path: Path, settings: dict[str, Any]) -> None:
    file, manifest = path / MANIFEST, json.dumps(settings, indent=2) + "\n"
    if not file.exists():
        for taken in (x for name in cli.OPTIMIZERS + _OURS for x in path.glob(name)):
            raise UserError(
                f"{taken} would be overwritten, and there is no {MANIFEST} to show "
                f"that this run made it. {_ELSEWHERE}"
            )
        files.write_whole(file, manifest.encode())
        return

    try:
        stored, wanted = json.loads(file.read_bytes()), json.loads(manifest)
        version = stored["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{file} does not describe a run ({error!r}). {_ELSEWHERE}"
        ) from error
    if version != FORMAT:
        raise UserError(
            f"{path} has workdir format {version}, and this version of the examples "
            f"reads format {FORMAT}. {_ELSEWHERE}"
        )
    names = sorted(stored.keys() | wanted.keys())
    if stored.get("example") != wanted["example"]:
        names = ["example"]
    changes = [
        f"  {name}: {stored.get(name)} there, {wanted.get(name)} now"
        for name in names
        if stored.get(name) != wanted.get(name)
    ]
    if changes:
        heading = f"{path} was made with another config, and is left untouched:"
        advice = "Repeat those settings to resume, or choose another --workdir."
        raise UserError("\n".join([heading, *changes, advice]))


class Checkpoints:
    """Keeps the latest Orbax checkpoint of a state, and of the metrics so far.

    Orbax gives a checkpoint its final name only once it is whole, and deletes the one
    before only after that, so a kill at any moment leaves one to resume from.
    """

    def __init__(self, folder: Path) -> None:
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
        )
        handlers: Any = {
            "state": ocp.StandardCheckpointHandler(),
            "history": ocp.JsonCheckpointHandler(),
        }
        self._folder, self._args = folder.resolve(), ocp.args
        self._manager = ocp.CheckpointManager(
            self._folder, options=options, item_handlers=handlers
        )
        self.close = self._manager.close

    def save(self, state: Any, history: list[dict[str, float]]) -> None:
        items = self._args.Composite(
            state=self._args.StandardSave(state),
            history=self._args.JsonSave({"rows": history}),
        )
        self._manager.save(int(history[-1]["step"]), args=items)

    def restore(self, shapes: Any, sharding: Any) -> tuple[Any, list[dict[str, float]]]:
        """Returns the latest state and history on any devices, or `(None, [])`."""
        step = self._manager.latest_step()
        if step is None:
            return None, []

        def placed(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        try:
            # An older release stored another tree, so it is read as it was written.
            stored: Any = self._manager.item_metadata(step)
            state = self._args.StandardRestore(jax.tree.map(placed, stored.state.tree))
            items = self._args.Composite(state=state, history=self._args.JsonRestore())
            found = self._manager.restore(step, args=items)
            restored = kfac_lite.restore(jax.tree.map(placed, shapes), found.state)
        except Exception as error:  # Orbax and TensorStore raise plain Exceptions too.
            raise UserError(
                f"Cannot restore {self._folder / str(step)}: it is damaged, or from "
                "a newer version. Choose another --workdir, or delete "
                f"{self._folder.parent} to start this optimizer afresh.\n"
                f"The cause: {str(error)[:400]}"
            ) from error
        return restored, found.history["rows"]
