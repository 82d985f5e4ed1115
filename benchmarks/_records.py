"""Reads and writes the benchmarks' JSON files."""

import json
import math
import os
import platform
from pathlib import Path
from typing import Any

import jax
import optax

from examples import files
from examples.errors import UserError

_WIDTH = 120


def read(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"{path} is not JSON ({error}). Mend or delete it.") from error
    if not isinstance(record, dict):
        raise UserError(f"{path} does not hold a JSON object. Mend or delete it.")
    return record


def write(path: Path, record: dict[str, Any]) -> None:
    files.write_whole(path, f"{_format(record)}\n".encode())


def number(value: float) -> float | None:
    """Six digits of `value`. JSON has no infinity, so that becomes null."""
    return float(f"{value:.6g}") if math.isfinite(value) else None


def machine() -> dict[str, Any]:
    """What a time depends on, besides the code."""
    device = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        device = f"{platform.machine()} CPU, {cores()} cores"
    return {
        "device": device,
        "jax": jax.__version__,
        "optax": optax.__version__,
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "compilation_cache": bool(jax.config.values["jax_compilation_cache_dir"]),
    }


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _format(value: Any, indent: str = "") -> str:
    """JSON with whatever fits on one line kept there, so that a run is a line."""
    flat = json.dumps(value, allow_nan=False)
    if len(flat) <= _WIDTH or not isinstance(value, dict | list):
        return flat
    inner = indent + "  "
    if isinstance(value, dict):
        items = [f"{json.dumps(k)}: {_format(v, inner)}" for k, v in value.items()]
    else:
        items = [json.dumps(item) for item in value]
    lines = ",\n".join(inner + item for item in items)
    return f"{flat[0]}\n{lines}\n{indent}{flat[-1]}"
