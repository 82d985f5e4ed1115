"""The format's version, and the refusal of a state that must not be trained on."""

from typing import Any

import jax
import numpy as np

from kfac_lite._optimizer.options import spell_rule

FORMAT_VERSION = 3


def check(state: Any, rule: str) -> None:
    """Checks a state that was given to `update`."""
    if not hasattr(state, "rule"):
        raise ValueError(
            f"`state` ({type(state).__name__}) is not this optimizer's state. Pass "
            "what `init` returned. If it comes from a checkpoint, open it with "
            "`kfac_lite.restore(tx.init(params), stored)`."
        )
    check_version(state.format_version, oldest=0)  # A state of zeros is a fresh one.
    check_rule(next(iter(state.rule)), rule)


def check_version(version: Any, oldest: int) -> None:
    """Refuses a format that cannot be read. A traced version cannot be seen."""
    (version,) = jax.tree.leaves(version)
    if isinstance(version, jax.core.Tracer):
        return
    found = np.max(np.asarray(version))
    if not oldest <= found <= FORMAT_VERSION:
        fix = "No release wrote that, so the state is damaged."
        if found > FORMAT_VERSION:
            fix = "Upgrade kfac_lite."
        raise ValueError(
            f"This optimizer state has format version {found}, and this release of "
            f"kfac_lite uses version {FORMAT_VERSION}. {fix}"
        )


def check_rule(stored: str, wanted: str) -> None:
    if stored != wanted:
        raise ValueError(
            f"This optimizer state was made under {spell_rule(stored)}, and the "
            f"optimizer has {spell_rule(wanted)}. Build the optimizer as it was, or "
            "start from a fresh state with `init`."
        )
