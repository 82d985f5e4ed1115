"""`step_rule="natural"`: the textbook step of Martens and Grosse (2015)."""

import math

import jax.numpy as jnp
from jax import Array

from kfac_lite._blocks.base import Block
from kfac_lite._optimizer.rules.base import Measured, Preconditioner, Rule, RuleState
from kfac_lite._tracing.layers import Layer
from kfac_lite.linalg._common import nonzero
from kfac_lite.linalg._kronecker import pi_damping


class Natural(Rule):
    """The step is ``(A ⊗ G + λ c I)⁻¹ M``, with the damping shared out by π.

    Here c is the mean eigenvalue of ``A ⊗ G``. The preconditioner is made of factors
    whose mean eigenvalue is 1, so the rule keeps c, as "curvature", and divides by it.
    """

    natural = True

    @classmethod
    def choose(cls, block: Block, layer: Layer, estimator: str) -> Rule | None:
        return cls((-1.0,) * len(block.factors))

    def init(self, block: Block) -> RuleState:
        return {"curvature": jnp.zeros(block.stack, block.dtype)}

    def refresh(
        self, state: RuleState, measured: Measured, damping: Array
    ) -> tuple[dict[str, Array], RuleState]:
        means = measured.means
        curvature = jnp.asarray(math.prod(means.values()))
        relative = self._relative_damping(list(means.values()), damping)
        return dict.fromkeys(means, relative), {"curvature": curvature}

    def apply(
        self,
        state: RuleState,
        preconditioner: Preconditioner,
        momentum: Array,
        magnitude: Array,
    ) -> tuple[Array, RuleState]:
        return preconditioner(momentum), state

    def length(self, state: RuleState, rms: Array, damping: Array) -> Array:
        return 1 / nonzero(state["curvature"])

    def activity(self, state: RuleState, magnitude: Array) -> Array:
        # A classifier that has fitted its data has next to no curvature, and dividing
        # by that would throw it far away. So this step fades with the curvature.
        return state["curvature"]

    def _relative_damping(self, means: list[Array], damping: Array) -> Array:
        return pi_damping([jnp.ones_like(x) for x in means], damping)[1]


class AbsoluteNatural(Natural):
    """The step is ``(A ⊗ G + λ I)⁻¹ M``, as in kfac-jax."""

    @property
    def label(self) -> str:
        return "natural"

    def length(self, state: RuleState, rms: Array, damping: Array) -> Array:
        curvature = state["curvature"]
        return 1 / jnp.where(curvature == 0, nonzero(damping), curvature)

    def activity(self, state: RuleState, magnitude: Array) -> Array:
        # Absolute damping already bounds the step, so it never fades.
        return jnp.ones_like(magnitude)

    def _relative_damping(self, means: list[Array], damping: Array) -> Array:
        return pi_damping(means, damping)[1]
