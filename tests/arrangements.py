"""The ways to spread a training step over devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import toys
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import kfac_lite
from kfac_lite import parallel

STEPS = 10
REPLICATED = {"hidden": {"kernel": P(), "bias": P()}, "scale": P(), "head": P()}
FSDP = {
    "hidden": {"kernel": P(None, "data"), "bias": P("data")},
    "scale": P("data"),
    "head": P("data"),
}
TENSOR = {
    "hidden": {"kernel": P(None, "model"), "bias": P("model")},
    "scale": P("model"),
    "head": P("model"),
}


def explicit_loss(level):
    """The toy loss, saying how to shard what an explicit mesh finds ambiguous."""

    def loss_fn(params, batch):
        tensor = "model" in jax.sharding.get_abstract_mesh().axis_names
        units = P("model") if tensor else P(None)
        (bias, scale) = jax.sharding.reshard(
            (params["hidden"]["bias"], params["scale"]), units
        )
        x = jnp.dot(
            batch["x"], params["hidden"]["kernel"], out_sharding=P("data", *units)
        )
        x = jnp.dot(jnp.tanh(x + bias) * scale, params["head"], out_sharding=P("data"))
        return (
            toys.losses_at(level)
            .softmax_cross_entropy_with_integer_labels(x, batch["y"])
            .mean()
        )

    return loss_fn


def optimizer(level, make_loss=toys.loss_at, **options):
    """Levels 1 to 3, or "adaptive", all free of sampling."""
    if level != 1:
        options.setdefault("estimator", "empirical")
    if level == "adaptive":
        return kfac_lite.adaptive_kfac(make_loss(3), toys.make_batch(), **options)
    arguments = toys.model_arguments(level, make_loss(level))
    return kfac_lite.kfac(3e-2, **arguments, **options)


def batches():
    return [toys.make_batch(32, seed) for seed in range(STEPS)]


def run(step, params, state, place):
    for batch in batches():
        params, state = step(params, state, place(batch))
    return params, state


@functools.cache
def on_one_device(level):
    tx, params = optimizer(level), toys.make_params()
    return run(jax.jit(toys.make_step(tx)), params, tx.init(params), lambda x: x)[0]


def make_mesh(kind=AxisType.Auto, model=1, devices=None):
    devices = jax.devices()[:devices]
    sizes = {"data": len(devices) // model} | ({"model": model} if model > 1 else {})
    shape, names = tuple(sizes.values()), tuple(sizes)
    return jax.make_mesh(shape, names, (kind,) * len(sizes), devices=devices)


def put(tree, mesh, specs):
    tree = jax.tree.map(np.asarray, tree)
    return jax.device_put(tree, jax.tree.map(lambda p: NamedSharding(mesh, p), specs))


def mapped_step(tx, check_vma=False):
    def step(params, state, batch):
        if check_vma:
            grads = jax.grad(lambda p: jax.lax.pmean(toys.loss(p, batch), "data"))(
                params
            )
        else:
            grads = jax.lax.pmean(jax.grad(toys.loss)(params, batch), "data")
        updates, state = tx.update(grads, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    return step


def shard_mapped(tx, mesh, check_vma):
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P()}
    step = mapped_step(tx, check_vma)
    return jax.jit(jax.shard_map(step, mesh=mesh, **specs, check_vma=check_vma))


def with_shard_map(level, check_vma):
    tx, params = optimizer(level, axis_name="data"), toys.make_params()
    mesh = make_mesh()
    start = put((params, tx.init(params)), mesh, P())
    step = shard_mapped(tx, mesh, check_vma)
    return run(step, *start, lambda batch: put(batch, mesh, P("data")))


def with_pmap(level):
    tx, params = optimizer(level, axis_name="data"), toys.make_params()

    def local_rows(x):
        own = np.split(np.asarray(x), jax.process_count())[jax.process_index()]
        return own.reshape(jax.local_device_count(), -1, *x.shape[1:])

    step = jax.pmap(mapped_step(tx), "data")
    start = jax.tree.map(
        lambda x: np.stack([x] * jax.local_device_count()), (params, tx.init(params))
    )
    return parallel.first(run(step, *start, lambda b: jax.tree.map(local_rows, b)))


def on_an_example(seed, way, devices=None):
    """Returns the factors that a step with no `batch=` finds on each local device."""

    def loss_fn(params, batch):
        noise = jax.random.normal(batch["key"], batch["x"].shape)
        x = batch["x"] * batch["kept"] + batch["deviation"] * noise
        return toys.loss_at(3)(params, batch | {"x": x})

    example, params = toys.make_batch(seed=seed), toys.make_params()
    example |= {"key": jax.random.key(seed), "deviation": seed + 0.5}
    example |= {"kept": example["x"] > -1}
    axis = "data" if way == "pmap" else None
    tx = kfac_lite.scale_by_kfac(
        loss_fn, example, estimator="per_class", axis_name=axis
    )

    def factors(params):
        return tx.update(params, tx.init(params), params)[1].estimates.factors

    if way == "pmap":
        found = jax.pmap(factors, "data")(parallel.replicate(params))
    else:
        kind = AxisType.Explicit if way == "explicit" else AxisType.Auto
        mesh = Mesh(devices or jax.devices(), "data", axis_types=(kind,))
        if way != "eager":
            factors = jax.jit(factors, out_shardings=NamedSharding(mesh, P()))
        # Unlike `device_put`, this takes hosts with unequal numbers of devices.
        whole = NamedSharding(mesh, P())
        found = factors(
            jax.tree.map(
                lambda x: jax.make_array_from_callback(x.shape, whole, x.__getitem__),
                params,
            )
        )
    shards = zip(*(x.addressable_shards for x in jax.tree.leaves(found)))
    return np.stack([toys.flat([x.data for x in own]) for own in shards])


def with_jit(level, kind, specs):
    mesh = make_mesh(kind, model=2 if specs is TENSOR else 1)
    make_loss = explicit_loss if kind == AxisType.Explicit else toys.loss_at
    tx, params = optimizer(level, make_loss), put(toys.make_params(), mesh, specs)
    with jax.set_mesh(mesh):
        step = jax.jit(toys.make_step(tx, make_loss(2)))
        return run(step, params, tx.init(params), lambda b: put(b, mesh, P("data")))
