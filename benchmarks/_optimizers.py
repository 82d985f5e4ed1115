"""The contestants, behind one interface."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import kfac_lite
from benchmarks.jobs.job import FROZEN, Job
from benchmarks.peers import _matrices, kfac_jax, normuon, soap
from examples.errors import UserError, check_choice

Options = Mapping[str, Any]
# These are `init(params) -> state` and `step(params, state, batch, key)`, which returns
# the new parameters and state.
Method = tuple[Callable[..., Any], Callable[..., tuple[Any, Any]]]

WARMUP_SHARE = 0.05
# The documentation advises this multiple of AdamW's rate, up to the highest.
RATE_MULTIPLE, HIGHEST_RATE = 4, 0.016
# So much damping turns the factors into the identity.
IDENTITY_DAMPING = 1e6
_MICRO_BATCHES = 4


class Knob(NamedTuple):
    """A value that is tuned: where to start, and what else to try."""

    start: float
    choices: tuple[float, ...]


class Contestant(NamedTuple):
    """An optimizer as it races.

    Attributes:
        build: `(job, schedule, weight_decay, options) -> Method`. It is called under
            `jit`, so the numbers may be tracers.
        rate: A guess at its rate, over the job's guess at AdamW's.
        knobs: What is tuned besides the rate, in that order.
        peer: Whether it is a rival.
    """

    build: Callable[[Job, optax.Schedule, Any, Options], Method]
    rate: float
    knobs: Mapping[str, Knob] = {}
    peer: bool = True


def schedule(peak: Any, steps: Any) -> optax.Schedule:
    """Rises over the first 5% of `steps`, then falls linearly to zero."""
    warmup = jnp.maximum(WARMUP_SHARE * steps, 1)

    def rate(step: Any) -> jax.Array:
        falling = (steps - step) / jnp.maximum(steps - warmup, 1)
        return peak * jnp.minimum((step + 1) / warmup, falling).clip(0, 1)

    return rate


def matrices_only(params: Any) -> Any:
    return jax.tree.map(lambda x: x.ndim > 1, params)


def _apart(params: Any, batch: Any) -> tuple[Any, Any]:
    """Moves any frozen parameters from the batch to the others."""
    if not (isinstance(batch, dict) and FROZEN in batch):
        return params, batch
    return params | batch[FROZEN], batch | {FROZEN: {}}


def _clipped(job: Job, tx: Any) -> optax.GradientTransformationExtraArgs:
    clip = [optax.clip_by_global_norm(job.clip)] if job.clip else []
    return optax.chain(*clip, tx)


def _method(job: Job, tx: Any, losses: Any, passes_batch: bool = True) -> Method:
    chain = _clipped(job, tx)

    def step(params: Any, state: Any, batch: Any, key: Any) -> Any:
        grads = jax.grad(functools.partial(job.loss, losses))(params, batch)
        grads = optax.tree.conj(grads)  # Optax leaves this to the user.
        whole, batch = _apart(params, batch)
        updates, state = chain.update(
            grads,
            state,
            params,
            batch=batch if passes_batch else None,
            full_params=whole,
        )
        return optax.apply_updates(params, updates), state

    return chain.init, step


def _peer(direction: Callable[..., optax.GradientTransformation]) -> Any:
    """Completes `direction(job, **options)` with weight decay, the rate and a cap."""

    def build(job: Job, rate: optax.Schedule, decay: Any, options: Options) -> Method:
        options = dict(options)
        caps = [options.pop("cap")] if "cap" in options else []
        tx = optax.chain(
            direction(job, **options),
            optax.add_decayed_weights(decay, matrices_only),
            optax.scale_by_learning_rate(rate),
            *(_matrices.cap_norms(job.as_matrices, job.hidden, x) for x in caps),
        )
        return _method(job, tx, optax.losses)

    return build


def _sgd(job: Job, momentum: Any = 0.9) -> optax.GradientTransformation:
    return optax.identity() if momentum is None else optax.trace(momentum, True)


def _adam(job: Job, **options: Any) -> optax.GradientTransformation:
    return optax.scale_by_adam(**options)


def _muon(job: Job, momentum: Any, adam_share: Any) -> optax.GradientTransformation:
    def as_matrix(x: jax.Array) -> Any:
        return optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1)

    muon = optax.contrib.muon(
        -1.0,
        beta=momentum,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(as_matrix, params),
    )
    return _matrices.beside_adam(muon, job.hidden, adam_share)


def _normuon(job: Job, momentum: Any, adam_share: Any) -> optax.GradientTransformation:
    tx = normuon.scale_by_normuon(job.as_matrices, momentum)
    return _matrices.beside_adam(tx, job.hidden, adam_share)


def _soap(job: Job, momentum: Any, period: Any) -> optax.GradientTransformation:
    tx = soap.scale_by_soap(job.as_matrices, momentum, period, orthogonal=False)
    return _matrices.beside_adam(tx, matrices_only, 1.0)


def _orthogonal_soap(job: Job, momentum: Any, period: Any, adam_share: Any) -> Any:
    tx = soap.scale_by_soap(job.as_matrices, momentum, period, orthogonal=True)
    return _matrices.beside_adam(tx, job.hidden, adam_share)


def _ours(losses: Any, passes_batch: bool = True, **fixed: Any) -> Contestant:
    """With None for `losses`, the optimizer is given no loss."""

    def build(job: Job, rate: optax.Schedule, decay: Any, options: Options) -> Method:
        options = {"weight_decay": decay, "mask": matrices_only, **fixed, **options}
        if losses is None:
            return _method(job, kfac_lite.kfac(rate, **options), optax.losses)
        example = job.example_batch if passes_batch else job.first_batch
        whole, batch = _apart(job.param_shapes, example)
        loss_fn = functools.partial(job.loss, losses)
        tx = kfac_lite.kfac(rate, loss_fn, batch, example_params=whole, **options)
        return _method(job, tx, losses, passes_batch)

    return Contestant(build, RATE_MULTIPLE, peer=False)


def _accumulating(multi_steps: bool) -> Contestant:
    """Takes a batch in up to four parts, by the manual's recipe or by `MultiSteps`."""

    def build(job: Job, rate: optax.Schedule, decay: Any, options: Options) -> Method:
        loss_fn = functools.partial(job.loss, kfac_lite.losses)
        examples = len(jax.tree.leaves(job.example_batch)[0])
        size = examples // math.gcd(examples, _MICRO_BATCHES)

        def first(batch: Any) -> Any:
            return jax.tree.map(lambda x: x[:size], batch)

        example = jax.eval_shape(first, job.example_batch)
        tx = kfac_lite.kfac(
            rate, loss_fn, example, weight_decay=decay, mask=matrices_only, **options
        )
        tx = _clipped(job, tx)
        multi = optax.MultiSteps(tx, examples // size)

        def by_recipe(params: Any, state: Any, batch: Any, *_: Any) -> Any:
            grads = kfac_lite.accumulators.mean_over_chunks(
                functools.partial(jax.grad(loss_fn), params), batch, size
            )
            updates, state = tx.update(grads, state, params, batch=first(batch))
            return optax.apply_updates(params, updates), state

        def micro_step(carry: Any, part: Any) -> Any:
            grads = jax.grad(loss_fn)(carry[0], part)
            updates, state = multi.update(grads, carry[1], carry[0], batch=part)
            return (optax.apply_updates(carry[0], updates), state), None

        def by_multi_steps(params: Any, state: Any, batch: Any, *_: Any) -> Any:
            parts = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), batch)
            return jax.lax.scan(micro_step, (params, state), parts)[0]

        return (multi.init, by_multi_steps) if multi_steps else (tx.init, by_recipe)

    return Contestant(build, RATE_MULTIPLE, peer=False)


_MOMENTUM = {"momentum": Knob(0.85, (0.3, 0.5, 0.7, 0.85, 0.93, 0.97, 0.99))}
_SHARE = {"adam_share": Knob(1.0, (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0))}
# The largest norm of a hidden matrix, over its first. No run reaches the last choice.
_CAP = {"cap": Knob(1.0, (1.0, 1e6))}
_PERIOD = {"period": Knob(40.0, (5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0))}

# Ours come first, because how long a peer must run depends on our score.
CONTESTANTS = {
    "kfac": _ours(kfac_lite.losses),
    "kfac_one_line": _ours(optax.losses, passes_batch=False),
    "kfac_example": _ours(kfac_lite.losses, passes_batch=False),
    "kfac_unmarked": _ours(optax.losses),
    "kfac_swap": _ours(None),
    "kfac_identity": _ours(kfac_lite.losses, damping=IDENTITY_DAMPING),
    # This has a diagonal for each factor wider than 513.
    "kfac_diagonal": _ours(kfac_lite.losses, max_factor_size=513),
    "kfac_accumulating": _accumulating(multi_steps=False),
    "kfac_multi_steps": _accumulating(multi_steps=True),
    "adam": Contestant(
        _peer(_adam), 1, {"b2": Knob(0.99, (0.8, 0.9, 0.95, 0.99, 0.999))}
    ),
    "normuon": Contestant(_peer(_normuon), 4, _CAP | _MOMENTUM | _SHARE),
    "soap": Contestant(_peer(_soap), 2, _CAP | _MOMENTUM | _PERIOD),
    "soap_orthogonal": Contestant(
        _peer(_orthogonal_soap), 4, _CAP | _MOMENTUM | _SHARE | _PERIOD
    ),
    "muon": Contestant(_peer(_muon), 4, _MOMENTUM | _SHARE),
    "sgd": Contestant(_peer(_sgd), 8),
    "kfac_jax": Contestant(kfac_jax.build, 4),
}
# Those that run on a job for which nothing is set up.
USUAL = ("kfac", "adam", "normuon", "soap", "soap_orthogonal")
# The peers that also treat weights as matrices, of which the best is our main rival.
MATRIX_PEERS = ("normuon", "muon", "soap", "soap_orthogonal")


def installed(name: str) -> bool:
    return name != "kfac_jax" or kfac_jax.installed()


def get(name: str) -> Contestant:
    check_choice("--optimizers", name, CONTESTANTS)
    require(name)
    return CONTESTANTS[name]


def require(name: str) -> None:
    if not installed(name):
        raise UserError(
            f"{name} is not installed. Install it with `pip install "
            "git+https://github.com/google-deepmind/kfac-jax`, or leave it out."
        )
