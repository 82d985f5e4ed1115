"""Writes event files with the ``tensorboard`` package's own writer."""

import importlib
import io
import numbers
import os
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

import jax
import numpy as np

from kfac_lite.summaries import _health, _reductions
from kfac_lite.summaries._reductions import Histogram


class Writer:
    """Writes TensorBoard summaries to a directory.

    Each method takes a step and a pytree, and tags a leaf with its path:
    ``{"train": {"loss": x}}`` appears as ``train/loss``. Call them outside ``jit``.
    Empty and non-finite values are never an error.

    Args:
        logdir: The directory, made if need be. ``None`` writes nothing, which suits
            every process of a multi-host run but one.
        start_step: The first step of a resumed run. TensorBoard then forgets what an
            earlier run wrote from that step on.

    Examples:
        >>> import tempfile
        >>> from kfac_lite import summaries
        >>> grads = {"kernel": jax.numpy.ones((2, 3))}
        >>> with tempfile.TemporaryDirectory() as logdir, Writer(logdir) as writer:
        ...     writer.scalars(0, {"loss": 2.3, "grads": summaries.statistics(grads)})
        ...     writer.histograms(0, {"grads": grads})
    """

    def __init__(
        self, logdir: str | os.PathLike[str] | None, *, start_step: int | None = None
    ) -> None:
        self._file = None
        self._closed = False
        if logdir is None:
            return
        self._events = _require("tensorboard.compat.proto.event_pb2")
        files = _require("tensorboard.summary.writer.event_file_writer")
        self._file = files.EventFileWriter(
            os.fspath(logdir), max_queue_size=1000, flush_secs=5
        )
        if start_step is not None:
            # The reader takes the first start it sees for the run's own, not a restart.
            for _ in range(2):
                self._emit(start_step, session_log={"status": "START"})

    def scalars(self, step: int, tree: Any) -> None:
        """Writes numbers, such as a loss or the result of `statistics`."""
        self._write(step, _tagged(tree), _encode_scalar)

    def histograms(self, step: int, tree: Any, *, buckets: int = 30) -> None:
        """Writes a histogram of each leaf: a `Histogram`, an array or a list.

        Values are counted into ``buckets`` on their device. Non-finite values and
        buckets are left out.
        """

        def is_leaf(x: Any) -> bool:
            is_list = isinstance(x, list) and all(
                isinstance(v, numbers.Real) for v in x
            )
            return is_list or isinstance(x, Histogram)

        leaves = _tagged(tree, is_leaf)
        for tag, leaf in leaves.items():
            if not isinstance(leaf, Histogram):
                values = np.array(leaf, float) if isinstance(leaf, list) else leaf
                leaves[tag] = _reductions.histograms({tag: values}, buckets)[tag]
        self._write(step, leaves, _encode_histogram)

    def images(self, step: int, tree: Any) -> None:
        """Writes an image for each leaf.

        A leaf has shape ``(height, width)``, ``(height, width, channels)`` with 1, 3 or
        4 channels, or ``(count, height, width, channels)``, which is laid out in a row.
        Integers run from 0 to 255 and floats from 0 to 1; the rest is clipped, and NaN
        is black.
        """
        self._write(step, _tagged(tree), _encode_image)

    def text(self, step: int, tree: Any) -> None:
        """Writes strings, which TensorBoard renders as Markdown."""
        self._write(step, _tagged(tree), _encode_text)

    def health(
        self,
        step: int,
        state: Any,
        grads: Any = None,
        updates: Any = None,
        *,
        spectra: bool = True,
    ) -> None:
        """Writes how K-FAC is doing, under ``kfac/``.

        ================================  ============================================
        ``damping``                       Relative to a factor's mean eigenvalue.
        ``skipped_steps`` and the like    The counts of `kfac_lite.diagnostics`.
        ``angle_degrees``                 Between ``updates`` and ``-grads``; NaN if
                                          either is zero.
        ``age/BLOCK``                     Of its preconditioner's statistics.
        ``trace/BLOCK/FACTOR``            The mean, if the block is a stack.
        ``condition/BLOCK/FACTOR``        Before damping; the worst of a stack.
        ``log10_spectrum/BLOCK/FACTOR``   A histogram of the eigenvalues.
        ================================  ============================================

        Eigenvalues lost in rounding count as machine epsilon times the largest, so a
        singular float32 factor has a condition number of 8.4e6. A zero one has NaN.

        Args:
            step: Where to plot it.
            state: The optimizer's state, or a pytree that holds it.
            grads: The gradients that ``update`` was given.
            updates: What it returned. Pass both for the angle, or neither.
            spectra: Whether to write the last two rows, which cost one
                eigendecomposition for each factor.

        Examples:
            >>> import tempfile
            >>> import kfac_lite
            >>> tx, grads = kfac_lite.kfac(1e-2), {"kernel": jax.numpy.ones((2, 3))}
            >>> updates, state = tx.update(grads, tx.init(grads))
            >>> with tempfile.TemporaryDirectory() as logdir, Writer(logdir) as writer:
            ...     writer.health(0, state, grads, updates)
        """
        if (grads is None) != (updates is None):
            raise ValueError(
                "The angle needs both `grads` and `updates`. Pass both, or neither."
            )
        scalars, buckets = _health.measure(state, grads, updates, spectra)
        self.scalars(step, {"kfac": scalars})
        self.histograms(step, {"kfac": buckets})

    def flush(self) -> None:
        """Waits until everything is on disk. It gets there within seconds anyway."""
        if self._file is not None and not self._closed:
            self._file.flush()

    def close(self) -> None:
        """Flushes and closes the file."""
        self._closed = True
        if self._file is not None:
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write(
        self,
        step: int,
        leaves: dict[str, Any],
        encode: Callable[[str, Any], dict[str, Any] | None],
    ) -> None:
        if self._closed:
            raise ValueError("This `Writer` is closed. Open a new one to write more.")
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((step, leaves))):
            raise TypeError(
                "A `Writer` cannot write traced values. Return them from the jitted "
                "function, reduced by `statistics` or `histograms`, and write those."
            )
        if self._file is None:
            return
        values = [
            {"tag": tag, **fields}
            for tag, leaf in jax.device_get(leaves).items()
            if (fields := encode(tag, leaf)) is not None
        ]
        if values:
            self._emit(step, summary={"value": values})

    def _emit(self, step: int, **fields: Any) -> None:
        assert self._file is not None
        event = self._events.Event(wall_time=time.time(), step=int(step), **fields)
        self._file.add_event(event)


def _require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Writing summaries needs tensorboard and pillow, but `{module}` could not "
            "be imported. Install them: pip install 'kfac-lite[summaries]'"
        ) from error


def _tagged(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf):
        tag = jax.tree_util.keystr(path, simple=True, separator="/")
        if not tag:
            raise ValueError("A summary needs a name. Pass a dict: `{'name': value}`.")
        if tag in leaves:
            raise ValueError(f"Two leaves have the tag '{tag}'. Rename one of them.")
        leaves[tag] = leaf
    return leaves


def _encode_scalar(tag: str, leaf: Any) -> dict[str, Any] | None:
    value = np.asarray(leaf)
    if value.size == 0:
        return None
    if value.size > 1 or value.dtype.kind in "cOSU":
        raise ValueError(
            f"Scalar '{tag}' must be one real number, got {value.dtype} of shape "
            f"{value.shape}. Use `statistics`, `Writer.histograms` or `Writer.text`."
        )
    return {"simple_value": float(value.item())}


def _encode_histogram(tag: str, histogram: Histogram) -> dict[str, Any] | None:
    edges, counts = (np.asarray(x, np.float64) for x in histogram)
    if edges.size == counts.size == 0:
        return None
    if counts.ndim != 1 or edges.shape != (len(counts) + 1,):
        raise ValueError(
            f"Histogram '{tag}' needs n + 1 edges for n counts, got shapes "
            f"{edges.shape} and {counts.shape}."
        )
    left, right = edges[:-1], edges[1:]
    finite = np.isfinite(left) & np.isfinite(right) & np.isfinite(counts)
    left, right, counts = left[finite], right[finite], counts[finite]
    if np.any(left > right) or np.any(counts < 0):
        raise ValueError(f"Histogram '{tag}' needs ascending edges and counts >= 0.")
    if not counts.any():
        return None

    # The format stores right edges only, so an empty bucket has to mark each gap.
    limits: list[float] = []
    heights: list[float] = []
    for start, end, count in zip(left, right, counts):
        if limits and start > limits[-1]:
            limits.append(start)
            heights.append(0.0)
        limits.append(end)
        heights.append(count)
    # Readers drop the empty buckets at each end, and put `min` and `max` there.
    filled = counts > 0
    with np.errstate(over="ignore", invalid="ignore"):
        centres = left / 2 + right / 2
        moments = {"sum": counts @ centres, "sum_squares": counts @ centres**2}
    return {
        "histo": {
            "min": left[filled][0],
            "max": right[filled][-1],
            "num": counts.sum(),
            "bucket_limit": limits,
            "bucket": heights,
            **moments,
        }
    }


def _encode_image(tag: str, leaf: Any) -> dict[str, Any] | None:
    pixels = np.asarray(leaf)
    if pixels.size == 0:
        return None
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 4:
        pixels = np.concatenate(list(pixels), axis=1)
    if pixels.ndim != 3 or pixels.shape[-1] not in (1, 3, 4):
        raise ValueError(
            f"Image '{tag}' has shape {np.shape(leaf)}. Pass (height, width), or "
            "([count,] height, width, channels) with 1, 3 or 4 channels."
        )
    white = 255 if pixels.dtype.kind in "iu" else 1
    levels = np.nan_to_num(pixels.astype(np.float64)).clip(0, white) * (255 / white)
    pixels = levels.round().astype(np.uint8)
    height, width, channels = pixels.shape
    png = io.BytesIO()
    image = _require("PIL.Image").fromarray(pixels[..., 0] if channels == 1 else pixels)
    image.save(png, format="PNG")
    return {
        "image": {
            "height": height,
            "width": width,
            "colorspace": channels,
            "encoded_image_string": png.getvalue(),
        }
    }


def _encode_text(tag: str, leaf: Any) -> dict[str, Any]:
    if not isinstance(leaf, str):
        raise TypeError(f"Text '{tag}' must be a string, got {type(leaf).__name__}.")
    return {
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "string_val": [leaf.encode(errors="replace")]},
    }
