"""`estimate_curvature`."""

import warnings
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import _blocks, _sharding, parallel
from kfac_lite._blocks import kronecker
from kfac_lite._curvature import joint, likelihood, mapped
from kfac_lite._curvature.curvature import Curvature, Space, decompose
from kfac_lite._curvature.statistics import Pass
from kfac_lite._tracing import model as tracing
from kfac_lite._tracing import modules, parameters
from kfac_lite._tracing.eager import compiled_when_eager
from kfac_lite._tracing.loss import Call, Loss, LossFn
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import Packed
from kfac_lite.linalg._common import choose
from kfac_lite.parallel._collectives import bound_axes


def estimate_curvature(
    loss_fn: LossFn,
    params: Any,
    batch: Any,
    estimator: str = "auto",
    key: Array | None = None,
    *,
    max_factor_size: int | None = None,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
    example_params: Any = None,
    ekfac: bool = False,
    weight_sharing: str = "expand",
) -> Curvature:
    """Estimates the Kronecker-factored curvature of `loss_fn` on all of `batch`.

    It warns if the result is not the Fisher, because the loss or a part of it does not
    come from `kfac_lite.losses`.

    Up to 256 parameters that belong to no layer, such as a fitted curve's, share one
    exact block. In a model that also has layers, that takes `estimator="exact"`.

    Args:
        loss_fn: Maps `params` and `batch` to a scalar.
        params: Where to measure. For an NNX or Equinox model, the curvature is that of
            its `nnx.Param`s or its inexact arrays.
        batch: What to measure on.
        estimator: As in `kfac`.
        key: For the labels or signs that the estimator draws; None is a fixed key.
            Use a new one for each batch that you `average`.
        max_factor_size: A wider factor is kept diagonal. None means 4096.
        has_aux: Whether `loss_fn` returns ``(loss, aux)``.
        axis_name: A mapped axis over whose devices the loss is averaged.
        example_params: The whole model, with its values, if `params` is a part of it.
        ekfac: Whether to measure the curvature along each of the factors' eigenvectors
            (George et al., 2018). It takes a second pass, and is more accurate.
        weight_sharing: "expand" counts each position that shares a weight as a row of
            its own. "reduce" makes one row of each example (Eschenhagen et al., 2023),
            which suits a loss with one prediction an example. Embeddings always expand.

    Examples:
        >>> from kfac_lite import losses
        >>> def loss_fn(w, x):
        ...     return losses.l2_loss(x @ w).sum()
        >>> x = jnp.array([[2.0, 0.0], [0.0, 3.0]])
        >>> estimate_curvature(loss_fn, jnp.ones(2), x, "exact").to_dense()
        Array([[4., 0.],
               [0., 9.]], dtype=float32)
    """
    choose("weight_sharing", weight_sharing, ("expand", "reduce"))
    if not isinstance(ekfac, bool):
        raise TypeError(f"`ekfac` must be True or False; got {ekfac!r}.")
    own = modules.trainable(params)
    skeleton, whole = modules.split(
        params if example_params is None else example_params
    )
    settings = estimator, _blocks.factor_limit(max_factor_size), ekfac, weight_sharing
    call = Call(
        Loss(loss_fn, has_aux, skeleton), modules.overlay(whole, own), Packed.of(batch)
    )
    key = jax.random.key(0) if key is None else key
    return _estimate((*settings, bound_axes(axis_name)), call, own, key)


@compiled_when_eager
def _estimate(settings: tuple[Any, ...], call: Call, own: Any, key: Array) -> Curvature:
    loss, params, batch = call.loss, call.params, call.batch
    estimator, limit, ekfac, weight_sharing, axes = settings
    params = _sharding.vary(params, _sharding.checked(axes))
    owned = parameters.locate(own, params)
    model = tracing.trace(
        loss, params, batch, empirical=estimator == "empirical", owned=set(owned)
    )
    blocks = _blocks.build(model.layers, params, limit)
    _warn_unless_fisher(estimator, model, blocks)
    measuring = Pass(
        model,
        [*jax.tree.leaves(params), *batch.arrays],
        likelihood.resolve(estimator, model),
        key,
        axes,
        "highest",
        batch.examples,
        weight_sharing == "reduce",
    )
    fisher = measuring.estimator != "empirical"
    loose = joint.find(blocks, limit, estimator == "exact") if fisher else None
    blocks = {x: y for x, y in blocks.items() if not (loose and x in loose.members)}
    found = measuring.factors(blocks)
    factors = {name: kronecker.with_bias(x) for name, (x, _) in found.items()}
    if loose:
        factors[loose.name] = loose.measure_exactly(model, measuring.inputs, axes)
    eigenbases = {}
    if ekfac and (layers := {b: layer for b, layer in blocks.items() if b.kernel}):
        spectra = decompose({block.name: factors[block.name] for block in layers})
        bases = {name: spectrum.bases for name, spectrum in spectra.items()}
        values = measuring.eigenvalues(layers, bases)
        eigenbases = {name: (bases[name], x) for name, x in values.items()}
    leaves, treedef = jax.tree.flatten(own)
    shapes = (jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in leaves)
    space = Space(
        (*blocks, *filter(None, [loose])),
        treedef,
        tuple(parameters.names(own)),
        tuple(shapes),
        owned,
    )
    examples = jnp.asarray(float(parallel.sum(measuring.examples, axes)))
    maps = {
        block.name: mapped.pullback(block, layer.map, measuring.inputs)
        for block, layer in blocks.items()
        if layer.map
    }
    return Curvature(factors, eigenbases, maps, examples, space)


def _warn_unless_fisher(estimator: str, model: Model, blocks: Any) -> None:
    if estimator == "auto" and not model.marks:
        warnings.warn(
            f"This curvature is not the Fisher, because {model.unmarked}, or mark it "
            "with `losses.custom`. It is made of the loss's own gradients, so it is "
            "far "
            'smaller. Pass `estimator="empirical"` if that is what you want.',
            stacklevel=2,
        )
    elif names := [f"'{b.name}'" for b, layer in blocks.items() if layer.unmarked]:
        warnings.warn(
            f"The curvature of {', '.join(names)} is the empirical Fisher and not the "
            "Fisher, because no loss from `kfac_lite.losses` depends on them. Mark "
            "their loss, with `losses.custom` if need be.",
            stacklevel=2,
        )
