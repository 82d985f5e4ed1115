"""Lets stacks of small matrices, of different shapes, share one call on an accelerator.

There, launching the kernels of a Newton-Schulz iteration takes longer than its
arithmetic. Zeros that pad a matrix cost next to nothing, and change no singular vector.
"""

from collections.abc import Callable, Sequence

from jax import Array

from kfac_lite.linalg._common import end_to_end, join, pad

# A GPU does about this many multiplications while it launches a few kernels.
LAUNCH_COST = 2**30


def share_calls(
    function: Callable[[Array], Array], stacks: Sequence[Array]
) -> list[Array]:
    """Returns `function` of each stack ``(count, m, n)``.

    `function` must act on each matrix alone, and only on its singular values.
    """
    results = list(stacks)
    for call in _plan_calls([x.shape for x in stacks]):
        if len(call) == 1:
            results[call[0]] = function(stacks[call[0]])
            continue
        tall = [stacks[i].mT if _is_wide(stacks[i]) else stacks[i] for i in call]
        _, *shape = _joined_shape([x.shape for x in tall])
        joined = function(join([pad(x, shape) for x in tall]))
        for i, x, span in zip(call, tall, end_to_end([len(x) for x in tall])):
            own = joined[span, : x.shape[1], : x.shape[2]]
            results[i] = own.mT if _is_wide(stacks[i]) else own
    return results


def _plan_calls(shapes: Sequence[tuple[int, ...]]) -> list[list[int]]:
    """Adds each stack to a call in which padding costs less than a launch would.

    A stack whose own work costs more than that would only lose by being copied.
    """

    def work(members: list[int]) -> int:
        count, rows, columns = _joined_shape([shapes[i] for i in members])
        return count * columns**2 * (2 * rows + columns)

    alone: list[list[int]] = []
    calls: list[list[int]] = []
    for i in sorted(range(len(shapes)), key=lambda i: sorted(shapes[i][1:]))[::-1]:
        if work([i]) >= LAUNCH_COST:
            alone.append([i])
            continue
        for call in calls[::-1]:
            if work([*call, i]) - work(call) - work([i]) < LAUNCH_COST:
                call.append(i)
                break
        else:
            calls.append([i])
    return alone + calls


def _joined_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, int, int]:
    """Returns the shape of one tall stack that holds them all, in multiples of 8."""
    rows, columns = (max(side(shape[1:]) for shape in shapes) for side in (max, min))
    return sum(shape[0] for shape in shapes), rows + -rows % 8, columns + -columns % 8


def _is_wide(x: Array) -> bool:
    return x.shape[1] < x.shape[2]
