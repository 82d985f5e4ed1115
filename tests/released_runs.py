"""The runs whose checkpoints each release leaves behind for the tests.

Run as a script under a release, this writes that release's checkpoints, and the
parameters that the same release reached from them. It needs a `flax.nnx` that imports.

    PYTHONPATH=. python tests/released_runs.py tests/state_format_4
"""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import toys
from flax import serialization

import kfac_lite

# No inversion is due between these steps unless `inverse_period` is 1, so EKFAC goes on
# with the eigenvectors and the eigenvalues that it stored.
SAVED_AT, ENDS_AT = 37, 40
OFTEN = {"statistics_period": 1, "inverse_period": 1}
EKFAC = {"statistics_period": 1, "inverse": "ekfac"}
MATRICES = ("a_shared", "b_unshared", "c_shared", "conv", "head", "stack")


def make_params():
    shapes = {
        "table": (7, 4),
        "conv": (2, 4, 4),
        # These three have one shape, and format 1 put them in two stacks.
        "a_shared": (4, 4),
        "b_unshared": (4, 4),
        "c_shared": (4, 4),
        "stack": (2, 4, 4),
        "head": (4, 3),
        "head_bias": (3,),
        "scale": (4,),
        "transformed": (3, 2),
    }
    return {
        name: toys.normal(*shape, seed=i) / 2
        for i, (name, shape) in enumerate(shapes.items())
    }


def make_batch(step):
    tokens = np.random.default_rng(step).integers(7, size=(24, 3), dtype=np.int32)
    return {"x": tokens, "y": tokens[:, 0] % 3}


@functools.cache
def loss_at(level):
    def loss_fn(p, batch):
        x = jax.lax.conv_general_dilated(
            jnp.asarray(p["table"])[batch["x"]],
            p["conv"],
            (1,),
            "SAME",
            dimension_numbers=("NWC", "WIO", "NWC"),
        )
        x = x + jnp.tanh(x @ p["a_shared"]) @ p["c_shared"]
        x, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, p["stack"])
        x = jnp.tanh(x[:, 0] @ p["b_unshared"]) * p["scale"]
        z = x @ p["head"] + p["head_bias"] + jnp.sin(p["transformed"]).sum(1)
        entropy = toys.losses_at(level).softmax_cross_entropy_with_integer_labels
        return entropy(z, batch["y"]).mean()

    return loss_fn


def arguments(level):
    return toys.model_arguments(level, loss_at(level), make_batch(0))


def kfac(level, rate=5e-3, **options):
    return kfac_lite.kfac(rate, **arguments(level), **options)


def chained():
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        kfac_lite.scale_by_kfac(**arguments(2), step_rule="rms", **OFTEN),
        optax.scale_by_learning_rate(optax.linear_schedule(5e-3, 1e-3, 50)),
    )


def partitioned(**options):
    ours = kfac(3, example_params=make_params(), **options)
    labels = {name: "ours" if name in MATRICES else "adam" for name in make_params()}
    parts = {"ours": ours, "adam": optax.adam(3e-3), "unused": ours}
    return optax.partition(parts, labels)


def injected():
    factory = optax.inject_hyperparams(kfac_lite.kfac, static_args="loss_fn")
    return factory(5e-3, **arguments(3), step_rule="polar", weight_decay=0.1, **OFTEN)


# A later release must take the same steps from these.
FIXED = {
    "rms 1": lambda: kfac(1, step_rule="rms", **OFTEN),
    "polar 1": lambda: kfac(1, step_rule="polar", **OFTEN),
    "polar 2": lambda: kfac(2, step_rule="polar", **OFTEN),
    "rms 3": lambda: kfac(3, step_rule="rms", max_factor_size=4, **OFTEN),
    "orthogonal 3": lambda: kfac(3, step_rule="orthogonal", **OFTEN),
    "natural": lambda: kfac(3, step_rule="natural", norm_constraint=1.0, **OFTEN),
    # Adam takes the parameters that EKFAC cannot, whose inverses are built anew.
    "rms ekfac": lambda: partitioned(step_rule="rms", **EKFAC),
    "natural ekfac": lambda: partitioned(step_rule="natural", **EKFAC),
    "chain": chained,
    "partition": lambda: partitioned(step_rule="rms", **OFTEN),
    "inject_hyperparams": injected,
}
# A later release may take better steps from these.
IMPROVING = {
    "auto 1": lambda: kfac(1),
    "auto 2": lambda: kfac(2),
    "auto 3": lambda: kfac(3),
    "auto ekfac": lambda: kfac(3, **EKFAC),
    "adaptive": lambda: kfac_lite.adaptive_kfac(**arguments(3)),
}
# These are saved after 3 steps and end after 6, each in a file of its own.
EXACT = {
    "gauss_newton": lambda: kfac_lite.gauss_newton(**arguments(3)),
    "spring": lambda: kfac_lite.gauss_newton(
        **arguments(3), learning_rate=0.1, damping=0.1, momentum=0.5
    ),
}


def read_orbax(path):
    """This is the manual's recipe, which does not ask for the writer's devices."""
    with ocp.StandardCheckpointer() as checkpointer:
        layout = checkpointer.metadata(path).item_metadata.tree
        blank = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), layout)
        return checkpointer.restore(path, blank)


def start(tx):
    return {"params": make_params(), "state": tx.init(make_params())}


def trainer(tx):
    step = jax.jit(toys.make_step(tx, loss_at(2), full=True))

    def train(run, first, last):
        carry = run["params"], run["state"]
        for i in range(first, last):
            carry = step(*carry, make_batch(i))
        return dict(zip(("params", "state"), carry))

    return train


def nnx_run(nnx):
    """Returns a model, its `nnx.Optimizer`, and a function that trains them."""
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(6, 5, rngs=rngs),
        nnx.LayerNorm(5, rngs=rngs),
        jnp.tanh,
        nnx.Linear(5, 4, rngs=rngs),
    )
    graph = nnx.graphdef(model)

    def model_loss(model, batch):
        entropy = kfac_lite.losses.softmax_cross_entropy_with_integer_labels
        return entropy(model(batch["x"]), batch["y"]).mean()

    def loss_fn(params, batch):
        return model_loss(nnx.merge(graph, params), batch)

    tx = kfac_lite.kfac(5e-3, loss_fn, toys.make_batch(), step_rule="rms", **OFTEN)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        optimizer.update(model, nnx.grad(model_loss)(model, batch), batch=batch)

    def train(first, last):
        for i in range(first, last):
            step(model, optimizer, toys.make_batch(seed=i))

    return model, optimizer, train


def main(folder):
    from flax import nnx

    saved, reached = {}, {}
    for name, build in (FIXED | IMPROVING).items():
        tx = build()
        train = trainer(tx)
        saved[name] = train(start(tx), 0, SAVED_AT)
        reached[name] = train(saved[name], SAVED_AT, ENDS_AT)["params"]

    model, optimizer, train = nnx_run(nnx)
    train(0, SAVED_AT)
    states = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    states = jax.tree.map(jnp.copy, states)
    train(SAVED_AT, ENDS_AT)
    reached["nnx"] = nnx.to_pure_dict(nnx.state(model))

    pure = {name: nnx.to_pure_dict(state) for name, state in states.items()}
    folder.mkdir(exist_ok=True)
    (folder / "saved.msgpack").write_bytes(
        serialization.to_bytes(saved | {"nnx": pure})
    )
    (folder / "reached.msgpack").write_bytes(serialization.to_bytes(reached))
    for name, build in EXACT.items():
        train = trainer(tx := build())
        run = train(start(tx), 0, 3)
        both = {"first": run, "last": train(run, 3, 6)["params"]}
        (folder / f"{name}.msgpack").write_bytes(serialization.to_bytes(both))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", saved | {"nnx": states})


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
