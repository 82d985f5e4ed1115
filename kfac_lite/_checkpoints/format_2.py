"""Turns a state of format 2 into one of format 3.

Format 3 says which batch the factors came from. It has no use for the first size of
each weight, and the natural step's curvatures are in its cache.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kfac_lite._checkpoints.fitting import Nested


def upgrade(state: Nested, rule: str, moments: Mapping[str, Any]) -> Nested:
    estimates = state["estimates"]
    return state | {
        "format_version": 3,
        "estimates": estimates
        | {"example_rows": np.zeros(np.shape(estimates["weights"]))},
        "rounded_steps": 0,
        "cache": {"layout": 0},
    }
