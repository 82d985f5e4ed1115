"""`gauss_newton`: the exact damped Gauss-Newton step, and SPRING."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kfac_lite import _sharding, parallel
from kfac_lite._curvature.quadratic import Quadratic
from kfac_lite._gauss_newton import float64, memory, metric, pace, step
from kfac_lite._gauss_newton.rows import Rows
from kfac_lite._gauss_newton.state import GaussNewtonState
from kfac_lite._gauss_newton.step import Hyperparameters
from kfac_lite._gauss_newton.unmarked import Terms
from kfac_lite._likelihoods import GAUSSIAN
from kfac_lite._tracing.loss import Call, LossFn
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import PyTree
from kfac_lite._transformation import options
from kfac_lite._transformation.arguments import Arguments
from kfac_lite._transformation.example import never_injected
from kfac_lite._transformation.state import spell, zeros_like
from kfac_lite._transformation.trained import Trained
from kfac_lite._transformation.transformation import Source, transformation

# With a learning rate, this is the damping of SPRING's paper.
_FIXED_DAMPING = 1e-3


@never_injected
def gauss_newton(
    loss_fn: LossFn,
    example_batch: Any,
    *,
    learning_rate: optax.ScalarOrSchedule | None = None,
    damping: optax.ScalarOrSchedule | None = None,
    momentum: optax.ScalarOrSchedule | None = None,
    norm_constraint: optax.ScalarOrSchedule | None = None,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
    example_params: optax.Params | None = None,
) -> optax.GradientTransformationExtraArgs:
    r"""The exact damped Gauss-Newton step, for a loss from `kfac_lite.losses`.

    With $F = J^T H J$ for the batch's Gauss-Newton matrix and $g$ for the gradient, the
    update is

    $$-\eta \, (F + \lambda I)^{-1} g.$$

    It is solved among the predictions or the parameters, whichever are fewer, and from
    each layer's inputs and cotangents wherever that is cheaper than the Jacobian. Time
    grows with the cube of that number, and memory with its square. The solve is in
    float64 on a CPU or a GPU. `update` needs ``params``, and also ``batch=`` unless the
    example batch is ``()``.

    **Without a learning rate** there is nothing to tune, and the parameters may be in
    any units. The step has momentum and geodesic acceleration, and $\lambda$ rises
    until it lowers the loss. So a zero update means that there is nothing left to gain,
    and `diagnostics` then says why. If each step has a new batch, the steps shorten as
    the loss levels out. Unmarked squares in `loss_fn` count as marked. A gradient that
    is not that of `loss_fn` is followed as in `adaptive_kfac`.

    **With one**, $\lambda$ is fixed, and this is stochastic reconfiguration (MinSR).
    With `momentum` it is SPRING (Goldshlager, Abrahamsen and Lin, 2024), whose
    direction is $\phi = (F + \lambda I)^{-1} (g + \lambda \mu \, \phi_\text{last})$.

    Args:
        learning_rate: $\eta$, a number or a schedule.
        damping: $\lambda$. With a rate it is absolute and may be a schedule, and None
            means 1e-3. Without one it is only where $\lambda$ starts, and None means
            the mean eigenvalue.
        momentum: $\mu$. It needs a rate, and may be a schedule.
        norm_constraint: The largest squared Euclidean length of an update, after the
            rate has multiplied it. It needs a rate, and may be a schedule. The other
            arguments are as in `kfac`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from kfac_lite import losses
        >>> def loss_fn(w, x):
        ...     return losses.l2_loss(x @ w, jnp.array([3.0, 4.0])).sum()
        >>> w, x = jnp.zeros(2), jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> tx = gauss_newton(loss_fn, x, learning_rate=1.0, damping=1e-6)
        >>> updates, _ = tx.update(jax.grad(loss_fn)(w, x), tx.init(w), w, batch=x)
        >>> print(*(f"{x:.3f}" for x in updates))
        3.000 2.000
    """
    springs = {"momentum": momentum, "norm_constraint": norm_constraint}
    for name, value in springs.items():
        if value is not None and learning_rate is None:
            raise ValueError(
                f"`{name}` needs a `learning_rate`: without one, `gauss_newton` "
                "chooses its own step. Give it a rate, or drop the option."
            )
    ranges = [
        (options.NON_NEGATIVE, "learning_rate", learning_rate),
        (options.POSITIVE, "damping", damping),
        (options.FRACTION, "momentum", momentum),
        (options.POSITIVE, "norm_constraint", norm_constraint),
    ]
    for allowed, name, value in (x for x in ranges if x[2] is not None):
        allowed.check(True, **{name: value})
    if damping is None:
        damping = 0.0 if learning_rate is None else _FIXED_DAMPING
    given = Arguments(
        loss_fn, example_batch, has_aux, example_params, spell("gauss_newton")
    )
    hyper = Hyperparameters(learning_rate, damping, momentum, norm_constraint)
    return transformation(_GaussNewton(options.hashable(axis_name)), hyper, given)


@dataclasses.dataclass(frozen=True)
class _GaussNewton:
    axis_name: Any
    name = "gauss_newton"
    state_type = GaussNewtonState

    @property
    def _axes(self) -> tuple[Hashable, ...]:
        return options.axes_of(self.axis_name)

    def init(self, hyper: Any, params: PyTree, call: Call | None) -> GaussNewtonState:
        trained, own = Trained.of(params, call), []
        if call:
            model = self._trace(trained, call)
            memory.check_size(trained, model, call, devices=1)
            own = metric.with_own_units(trained, model)
        shapes = GaussNewtonState.shapes({}, trained.dtype)
        fields = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        leaves = trained.leaves(params)
        fields["metric"] = {
            trained.names[i]: zeros_like(leaves[i], real=True) for i in own
        }
        last = jax.tree.map(zeros_like, params)
        return GaussNewtonState(**fields, last_update=last).started(hyper)

    def update(
        self,
        hyper: Hyperparameters,
        grads: PyTree,
        state: GaussNewtonState,
        weights: Any,
        call: Call,
        source: Source,
    ) -> tuple[PyTree, GaussNewtonState]:
        if source == "empty":
            return optax.tree.zeros_like(grads), state.counted(jnp.array(False))
        trained, moments = Trained.of(grads, call), state.last_update
        model = self._trace(trained, call)
        names = {i: trained.names[i] for i in metric.with_own_units(trained, model)}
        last = trained.leaves(moments)
        shapes = {x: jax.eval_shape(jnp.real, last[i]) for i, x in names.items()}
        state.check_fits(GaussNewtonState.shapes(shapes, trained.dtype), grads)
        state = state.started(hyper)._replace(
            last_update=last, metric={i: state.metric[x] for i, x in names.items()}
        )
        gradient = _sharding.cast_like(trained.leaves(grads), last)

        def take() -> Any:
            if hyper.learning_rate is not None:
                batch = self._batch(trained, model, call, None)
                return step.spring(batch, hyper, state, gradient)
            batch = self._batch(trained, model, call, Terms(model, trained.shapes))
            return step.levenberg_marquardt(batch, state, gradient)

        found, state = float64.call_mappably(take)
        found = _sharding.cast_like(found, trained.leaves(grads))
        return trained.tree(found, grads), state._replace(
            last_update=trained.tree(state.last_update, moments),
            metric={x: state.metric[i] for i, x in names.items()},
        )

    def _trace(self, trained: Trained, call: Call) -> Model:
        model = trained.trace(call, self._axes, empirical=False)
        model.require_marks(spell(self.name), ", or use `kfac`")
        return model

    def _batch(
        self, trained: Trained, model: Model, call: Call, unmarked: Terms | None
    ) -> step.Batch:
        axes = self._axes
        if unmarked and (marked := unmarked.marked(call)):
            call, model = marked, self._trace(trained, marked)
        memory.check_size(trained, model, call, parallel.sum(1, axes))
        quadratic = Quadratic(model, call, trained.shapes, axes)
        penalties = unmarked.diagonal(quadratic.inputs) if unmarked else {}
        fixed = [
            x
            for mark, x in zip(model.marks, quadratic.roots)
            if mark.likelihood is not GAUSSIAN
        ]
        params = jax.tree.leaves(call.params)
        return step.Batch(
            {i: jnp.asarray(params[i]) for i in trained.shapes},
            quadratic,
            Rows(trained, model, call, quadratic, axes),
            parallel.mean(penalties, axes),
            pace.checksum(call.batch.arrays, axes),
            parallel.sum(sum(jnp.sum(x * x) for x in fixed), axes),
        )
