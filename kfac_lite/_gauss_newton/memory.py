"""Refuses a batch whose system would not fit in memory."""

import math
import os
from pathlib import Path

import jax

from kfac_lite._gauss_newton import jacobian
from kfac_lite._gauss_newton.float64 import solve_dtype
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.model import Model
from kfac_lite._transformation.trained import Trained

# The matrix, its damped copy and its Cholesky factor may all be alive at once.
_COPIES = 3
# Linux gives a container's limit in the first or the second, by the version of cgroups.
_CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def check_size(trained: Trained, model: Model, call: Call, devices: int) -> None:
    residuals = devices * sum(math.prod(x.shape) for x in (*model.marks, *model.priors))
    leaves = jax.tree.leaves(call.params)
    parameters = sum(jacobian.real_size(leaves[i]) for i in trained.shapes)
    largest = math.isqrt(_available() // _COPIES // solve_dtype(trained.dtype).itemsize)
    if min(residuals, parameters) > largest:
        examples = devices * call.batch.examples * largest // residuals
        raise ValueError(
            f"This batch is too large for `gauss_newton`: it has {residuals:,} "
            f"residuals, and the model {parameters:,} parameters. One of the two must "
            f"be at most {largest:,} to fit in memory. Use a batch of about "
            f"{examples:,} examples, or `kfac`."
        )


def _available() -> int:
    """Returns the device's bytes or, on a CPU, the least limit on this process."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    if os.name != "posix":
        return 2**34
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    texts = [x.read_text().strip() for x in _CONTAINER_LIMITS if x.exists()]
    limits += [int(text) for text in texts if text.isdigit()]
    # What JAX has mapped already counts against a limit on the address space.
    pages = Path("/proc/self/statm")
    used = [*map(int, pages.read_text().split())] if pages.exists() else [0] * 6
    for kind, taken in ((resource.RLIMIT_AS, used[0]), (resource.RLIMIT_DATA, used[5])):
        if (soft := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(max(soft - taken * os.sysconf("SC_PAGE_SIZE"), 0))
    return min(limits)
