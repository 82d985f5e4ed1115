"""Turns a state of format 3 into one of format 4.

In format 4 the average gradient has no field called "value", which Optax's line
searches look for, and `gauss_newton` has a state of its own. What the default rule and
`gauss_newton` have gained starts at zero, as in a fresh state.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kfac_lite._checkpoints.fitting import Nested, matrices


def upgrade(state: Nested, rule: str, moments: Mapping[str, Any]) -> Nested:
    new = state | {"format_version": 4, "cache": {"layout": 0}}
    if rule == "gauss_newton":
        counts = "skipped_statistics", "failed_factorizations"
        new |= {name: state["estimates"][name] for name in counts}
        return new | {"metric": {}, "outcome": {}, "pace": {}}
    if rule == "adaptive":
        return new
    zeros = np.zeros(sum(member >= 0 for _, member in matrices(state)))
    return new | {
        "first_moment_weight": state["first_moment"]["weight"],
        "quietness": zeros,
        "gradient_size": zeros,
    }
