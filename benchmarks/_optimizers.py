"""The contestants, behind one interface."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import optax

import kfac_lite
import kfac_lite.losses
from benchmarks import _kfac_jax
from benchmarks._workloads import Workload
from examples._errors import UserError

Options = Mapping[str, Any]


class Method(NamedTuple):
    """`init(params) -> state`, and `step(params, state, batch, key, phase)`.

    `step` returns the new parameters and state. `phase` is one of the contestant's.
    """

    init: Callable[[Any], Any]
    step: Callable[..., tuple[Any, Any]]


@dataclasses.dataclass(frozen=True)
class Contestant:
    """An optimizer as it races.

    Attributes:
        build: `(workload, schedule, options) -> (init, step)`, as in `Method`. It is
            called under `jit`, so the schedule and the options may hold tracers.
        peer: Whether it comes from another library.
        takes_options: False for rows that stand for the defaults.
        has_rate: Whether, with these options, there is a learning rate to tune.
        defaults: Options that are always passed, so that floats among them can be
            swept without compiling again.
        phases: For an optimizer that picks its program on the host: a label for each
            step of its cycle. One program is compiled per distinct label.
    """

    build: Callable[[Workload, optax.Schedule, Options], tuple[Any, Any]]
    peer: bool = False
    takes_options: bool = True
    has_rate: Callable[[Options], bool] = lambda options: True
    defaults: Callable[[Options], Options] = lambda options: {}
    phases: Callable[[Options], Sequence[int]] = lambda options: (0,)


def _method(
    tx: optax.GradientTransformation, loss_fn: Any, needs_batch: bool = False
) -> Method:
    def step(params: Any, state: Any, batch: Any, key: Any, phase: int) -> Any:
        extra = {"batch": batch} if needs_batch else {}
        grads = jax.grad(loss_fn)(params, batch)
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return Method(tx.init, step)


def _sgd(workload: Workload, rate: optax.Schedule, options: Options) -> Method:
    tx = optax.sgd(rate, **{"momentum": 0.9, "nesterov": True, **options})
    return _method(tx, workload.loss_fn(optax.losses))


def _adam(workload: Workload, rate: optax.Schedule, options: Options) -> Method:
    tx = optax.adam(rate, **{"b2": 0.99, **options})
    return _method(tx, workload.loss_fn(optax.losses))


def _muon(workload: Workload, rate: optax.Schedule, options: Options) -> Method:
    def as_matrix(x: jax.Array) -> Any:
        # Left alone, optax hands everything that is not 2-D to Adam.
        if x.ndim < 2:
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1)

    tx = optax.contrib.muon(
        rate,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(as_matrix, params),
        **{"consistent_rms": 0.2, **options},
    )
    return _method(tx, workload.loss_fn(optax.losses))


def _kfac_with(losses: Any) -> Callable[[Workload, optax.Schedule, Options], Method]:
    def build(workload: Workload, rate: optax.Schedule, options: Options) -> Method:
        loss_fn = workload.loss_fn(losses)
        tx = kfac_lite.kfac(rate, loss_fn, workload.example_batch, **options)
        return _method(tx, loss_fn, needs_batch=True)

    return build


def _kfac_swap(workload: Workload, rate: optax.Schedule, options: Options) -> Method:
    return _method(kfac_lite.kfac(rate, **options), workload.loss_fn(optax.losses))


def _adaptive(workload: Workload, rate: optax.Schedule, options: Options) -> Method:
    loss_fn = workload.loss_fn(kfac_lite.losses)
    tx = kfac_lite.adaptive_kfac(loss_fn, workload.example_batch, **options)
    return _method(tx, loss_fn, needs_batch=True)


# Ours come first, because the time after which a peer gives up depends on them.
CONTESTANTS = {
    "kfac_best": Contestant(_kfac_with(kfac_lite.losses)),
    "kfac": Contestant(_kfac_with(kfac_lite.losses), takes_options=False),
    "kfac_unmarked": Contestant(_kfac_with(optax.losses)),
    "kfac_swap": Contestant(_kfac_swap),
    "adaptive_kfac": Contestant(_adaptive, has_rate=lambda options: False),
    "muon": Contestant(_muon, peer=True),
    "adam": Contestant(_adam, peer=True),
    "sgd": Contestant(_sgd, peer=True),
    "kfac_jax": Contestant(
        _kfac_jax.build,
        peer=True,
        has_rate=_kfac_jax.has_rate,
        defaults=_kfac_jax.defaults,
        phases=_kfac_jax.phases,
    ),
}
# The two rows that the others are measured against.
HEADLINE = ("kfac", "kfac_best")
# With their closest rivals: those that come first when time is short.
LEADING = (*HEADLINE, "muon", "adam")
# The others give up after this many times the seconds of the faster headline row.
PATIENCE = 10


def installed(name: str) -> bool:
    return name != "kfac_jax" or _kfac_jax.installed()


def get(name: str) -> Contestant:
    if name not in CONTESTANTS:
        raise UserError(
            f"There is no optimizer {name!r}. Choose from {', '.join(CONTESTANTS)}."
        )
    if not installed(name):
        raise UserError(
            f"{name} is not installed. Install it with `pip install "
            "git+https://github.com/google-deepmind/kfac-jax`, or leave it out."
        )
    return CONTESTANTS[name]
