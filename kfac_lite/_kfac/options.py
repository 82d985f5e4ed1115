"""K-FAC's options, sorted by whether they shape the program."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from kfac_lite import _blocks
from kfac_lite._blocks.base import Block
from kfac_lite._curvature.likelihood import ESTIMATORS
from kfac_lite._kfac.stacks import Direction
from kfac_lite._tracing.layers import Layer
from kfac_lite._transformation import options
from kfac_lite.linalg._common import choose

INVERSES = ("auto", "cholesky", "newton_schulz", "eigh", "ekfac")


class Rule(NamedTuple):
    """What the plan needs to know of a step rule.

    Attributes:
        direction: Maps a block, its layer and the estimator to the layer's direction,
            or to None for Adam's step.
        natural: Whether the step's length comes from the curvature. Such a step needs
            the true Fisher of the whole batch, in full precision.
        budgeted: Whether wide factors are split into blocks, to fit a memory budget.
    """

    direction: Callable[[Block, Layer, str], Direction | None]
    natural: bool = False
    budgeted: bool = False


class Hyperparameters(NamedTuple):
    """The options that are numbers or schedules. Each may be traced."""

    damping: Any
    ema_decay: Any
    statistics_period: Any
    inverse_period: Any
    seed: Any
    momentum: Any = None
    norm_constraint: Any = None
    cg_iterations: Any = None

    def checked(self) -> "Hyperparameters":
        options.NON_NEGATIVE.check(True, damping=self.damping)
        options.DECAY.check(ema_decay=self.ema_decay)
        options.COUNT.check(statistics_period=self.statistics_period)
        options.COUNT.check(inverse_period=self.inverse_period)
        options.SEED.check(seed=self.seed)
        if self.norm_constraint is not None:
            options.POSITIVE.check(True, norm_constraint=self.norm_constraint)
        return self


@dataclasses.dataclass(frozen=True)
class Options:
    """The options that decide which program is compiled.

    Attributes:
        name: The `step_rule`, or "adaptive".
        inverse: Here "auto" means Newton-Schulz on an accelerator, and an exact method
            on a CPU.
    """

    name: str
    rule: Rule
    axis_name: Any
    estimator: str
    inverse: str
    absolute_damping: bool
    max_factor_size: int | None

    def __post_init__(self) -> None:
        choose("estimator", self.estimator, ESTIMATORS)
        choose("inverse", self.inverse, INVERSES)
        _blocks.factor_limit(self.max_factor_size)
        if not isinstance(self.absolute_damping, bool):
            raise TypeError(
                "`absolute_damping` must be True or False, and says how to read "
                f"`damping`; got {self.absolute_damping!r}."
            )
        if self.inverse == "newton_schulz" and self.rule.natural:
            raise ValueError(
                '`inverse="newton_schulz"` is too rough for a step whose length comes '
                'from the curvature. Use "cholesky".'
            )

    @property
    def axes(self) -> tuple[Hashable, ...]:
        return options.axes_of(self.axis_name)
