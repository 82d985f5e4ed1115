"""Runs kfac-jax beside each translation in docs/kfac-jax.md, where it is installed."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from toys import assert_close, flat, normal

import kfac_lite
from kfac_lite import losses

try:
    import kfac_jax
except ImportError:
    kfac_jax = None
pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.skipif(not kfac_jax, reason="kfac_jax does not import"),
]

LIKELIHOODS = {
    "softmax": ("register_softmax_cross_entropy_loss", "softmax_cross_entropy"),
    "sigmoid": ("register_sigmoid_cross_entropy_loss", "sigmoid_binary_cross_entropy"),
    "squared": ("register_squared_error_loss", "squared_error"),
    "normal": ("register_normal_predictive_distribution", "squared_error"),
}


@pytest.fixture(autouse=True)
def newer_jax(monkeypatch):
    """Replaces the two parts of kfac-jax 0.0.8 that fail on JAX 0.10."""

    def evaluate(eqn, values):
        found = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
        return found if eqn.primitive.multiple_results else [found]

    matcher = sys.modules["kfac_jax._src.tag_graph_matcher"]
    monkeypatch.setattr(matcher, "eval_jaxpr_eqn", evaluate)
    # This only orders the rows of a dense matrix, whose eigenvalues are compared.
    monkeypatch.setattr(kfac_jax.CurvatureBlock, "parameters_canonical_order", (0, 1))


class Problem:
    def __init__(self, likelihood="softmax", penalty=0.0):
        (self.register, self.loss), self.penalty = LIKELIHOODS[likelihood], penalty
        self.params = {
            name: {"b": normal(n, seed=m) / 3, "w": normal(m, n, seed=n) / 3}
            for name, (m, n) in {"first": (4, 5), "second": (5, 3)}.items()
        }
        self.batches = [
            (normal(32, 4, seed=i), jax.nn.softmax(normal(32, 3, seed=9 + i)))
            for i in range(8)
        ]

    def _loss(self, module, params, batch):
        first, second = params["first"], params["second"]
        z = jnp.tanh(batch[0] @ first["w"] + first["b"]) @ second["w"] + second["b"]
        if module is optax:
            getattr(kfac_jax, self.register)(z, batch[1])
        penalty = self.penalty / 2 * optax.tree.vdot(params, params)
        return getattr(module, self.loss)(z, batch[1]).sum() / len(z) + penalty

    def ours(self, params, batch):
        return self._loss(losses, params, batch)

    def theirs(self, params, batch):
        return self._loss(optax, params, batch)

    def train_ours(self, tx, batches=None):
        params, state = self.params, tx.init(self.params)
        for batch in batches or self.batches:
            grads = jax.grad(self.ours)(params, batch)
            updates, state = tx.update(grads, state, params, batch=batch)
            params = optax.apply_updates(params, updates)
        return params

    def train_theirs(self, batches=None, **options):
        options = {"l2_reg": 0.0, "num_burnin_steps": 0} | options
        optimizer = kfac_jax.Optimizer(jax.value_and_grad(self.theirs), **options)
        params, key = jax.tree.map(jnp.copy, self.params), jax.random.key(0)
        state = optimizer.init(params, key, self.batches[0])
        for step, batch in enumerate(batches or self.batches):
            params, state, _ = optimizer.step(
                params, state, key, batch=batch, global_step_int=step
            )
        return params


def rate(step):
    """Is 0 at the first step and at the last."""
    return 0.03 * step * (7 - step)


@pytest.mark.parametrize(
    ("likelihood", "momentum", "l2_reg", "constraint"),
    [
        ("softmax", 0.9, 0.0, None),
        ("sigmoid", 0.5, 0.02, 1e-3),
        ("squared", 0.9, 0.02, None),
        ("normal", 0.0, 0.0, 1e-3),  # FermiNet's kind of settings.
    ],
)
def test_the_recipe_takes_the_same_steps(likelihood, momentum, l2_reg, constraint):
    p = Problem(likelihood, penalty=l2_reg)
    want = p.train_theirs(
        learning_rate_schedule=rate,
        momentum_schedule=lambda step: momentum,
        damping_schedule=lambda step: 0.01,
        l2_reg=l2_reg,
        norm_constraint=constraint,
        estimation_mode="fisher_exact",
        curvature_ema=0.95,
        inverse_update_period=1,
    )
    tx = optax.chain(
        kfac_lite.kfac(
            rate,
            p.ours,
            p.batches[0],
            step_rule="natural",
            momentum=0.0,
            damping=0.01 + l2_reg,
            absolute_damping=True,
            norm_constraint=constraint and (lambda t: constraint / rate(t) ** 2),
            estimator="per_class",
            ema_decay=0.95,
            statistics_period=1,
            inverse_period=1,
        ),
        optax.trace(momentum),
    )
    start = flat(p.params)
    assert_close(flat(p.train_ours(tx)) - start, flat(want) - start, 1e-5)


@pytest.mark.parametrize("devices", [1, 8])
def test_aux_keys_state_and_devices_carry_over(devices):
    p, key, axis = Problem(), jax.random.key(0), "i" if devices > 1 else None
    copy = kfac_lite.parallel.replicate if axis else lambda x: jax.tree.map(jnp.copy, x)
    batch = jax.tree.map(lambda x: x.reshape(8, 4, -1) if axis else x, p.batches[0])

    def theirs(params, state, key, batch):
        return state * p.theirs(params, batch), (state, {"note": state})

    def ours(params, batch):
        return batch["state"] * p.ours(params, batch["rows"]), batch["state"]

    optimizer = kfac_jax.Optimizer(
        jax.value_and_grad(theirs, has_aux=True),
        l2_reg=0.0,
        value_func_has_aux=True,
        value_func_has_state=True,
        value_func_has_rng=True,
        estimation_mode="fisher_exact",
        num_burnin_steps=0,
        multi_device=bool(axis),
        pmap_axis_name="i",
    )
    keys = jax.random.split(key, 8) if axis else key
    params, one, rate, zero, damping = map(copy, (p.params, 1.0, 0.3, 0.0, 0.01))
    state = optimizer.init(params, keys, batch, one)
    settings = {"learning_rate": rate, "momentum": zero, "damping": damping}
    want = optimizer.step(params, state, keys, batch=batch, func_state=one, **settings)

    options = {"step_rule": "natural", "estimator": "per_class", "has_aux": True}
    options |= {"damping": 0.01, "absolute_damping": True, "axis_name": axis}
    tx = kfac_lite.kfac(0.3, ours, {"state": 1.0, "rows": p.batches[0]}, **options)

    def step(params, state, rows):
        batch = {"state": 1.0, "rows": rows}
        grads = kfac_lite.parallel.mean(jax.grad(p.ours)(params, rows), axis)
        return tx.update(grads, state, params, batch=batch)[0]

    step = jax.pmap(step, axis) if axis else step
    got = step(*copy((p.params, tx.init(p.params))), batch)
    assert_close(flat(got), flat(want[0]) - flat(copy(p.params)), 1e-5)


def test_the_adaptive_methods_reach_the_same_loss():
    p = Problem()
    batches = p.batches[:1] * 40
    theirs = p.train_theirs(
        batches,
        use_adaptive_learning_rate=True,
        use_adaptive_momentum=True,
        use_adaptive_damping=True,
        initial_damping=0.1,
    )
    ours = p.train_ours(kfac_lite.adaptive_kfac(p.ours, batches[0]), batches)
    start, *ends = (p.ours(x, batches[0]) for x in (p.params, theirs, ours))
    assert 0.7 < (start - ends[1]) / (start - ends[0]) < 1.5


@pytest.mark.parametrize(
    ("mode", "estimator", "tolerance"),
    [
        ("fisher_exact", "per_class", 1e-6),
        ("ggn_exact", "exact", 1e-6),
        ("fisher_empirical", "empirical", 1e-6),
        ("fisher_gradients", "sampled", 0.3),
        ("fisher_curvature_prop", "sampled", 0.3),
        (None, "sampled", 0.3),
    ],
)
def test_the_curvatures_agree(mode, estimator, tolerance):
    p, key = Problem(), jax.random.key(0)
    batch = p.batches[0]
    if estimator == "sampled":
        batch = jax.tree.map(lambda x: jnp.tile(x, (64, 1)), batch)
    theirs = kfac_jax.BlockDiagonalCurvature(p.theirs, default_estimation_mode=mode)
    assert theirs.default_estimation_mode == (mode or "ggn_curvature_prop")
    state = theirs.init(key, (p.params, batch), [1, -1, -0.5], [], False)
    state = theirs.update_curvature_matrix_estimate(
        state, 0.0, 1.0, 0.0, len(batch[0]), key, (p.params, batch)
    )
    ours = kfac_lite.estimate_curvature(p.ours, p.params, batch, estimator, key=key)
    v, exact = p.params, (True, False, None)
    pairs = [
        (ours.multiply(v), theirs.multiply(state, v, 0.0, *exact)),
        (ours.solve(v, 0.1), theirs.multiply_inverse(state, v, 0.1, *exact)),
        (
            ours.power(v, -0.5, 0.1),
            theirs.multiply_matpower(state, v, 0.1, -0.5, *exact),
        ),
        (
            jnp.sort(ours.eigenvalues()),
            np.sort(flat(theirs.block_eigenvalues(state, False))),
        ),
        (
            np.linalg.eigvalsh(ours.to_dense()),
            np.linalg.eigvalsh(theirs.to_dense_matrix(state)),
        ),
    ]
    for got, want in pairs:
        assert_close(got, want, tolerance)


def test_the_exact_products_agree():
    p = Problem()
    arguments = p.params, p.batches[0]
    theirs = kfac_jax.ImplicitExactCurvature(p.theirs)
    want = theirs.multiply_ggn(arguments, p.params)
    assert_close(kfac_lite.ggn_vector_product(p.ours, *arguments, p.params), want, 1e-9)
    want = theirs.multiply_hessian(arguments, p.params)
    got = kfac_lite.hessian_vector_product(p.ours, *arguments, p.params)
    assert_close(got, want, 1e-9)


def convolution(p, x):
    layout = "NHWC", "HWIO", "NHWC"
    y = jax.lax.conv_general_dilated(x, p, (1, 1), "VALID", dimension_numbers=layout)
    return jnp.tanh(y).reshape(len(x), -1)


@pytest.mark.parametrize(
    ("model", "shape", "inputs"),
    [
        (convolution, (2, 2, 2, 3), (6, 3, 3, 2)),
        (lambda p, x: jnp.tanh(x @ p).reshape(len(x), -1), (4, 3), (6, 2, 4)),
        (lambda p, x: jnp.tanh(x * p), (4,), (6, 4)),
    ],
    ids=["convolution", "shared", "scale"],
)
def test_the_other_layers_get_the_same_blocks(model, shape, inputs):
    w, x, key = normal(*shape) / 2, normal(*inputs), jax.random.key(0)

    def their_loss(w, x):
        z = model(w, x)
        kfac_jax.register_squared_error_loss(z, 0 * z)
        return jnp.sum(z**2) / len(x)

    def our_loss(w, x):
        return losses.squared_error(model(w, x)).sum() / len(x)

    theirs = kfac_jax.BlockDiagonalCurvature(
        their_loss, default_estimation_mode="fisher_exact"
    )
    state = theirs.init(key, (w, x), [1], [], False)
    state = theirs.update_curvature_matrix_estimate(state, 0, 1, 0, len(x), key, (w, x))
    ours = kfac_lite.estimate_curvature(our_loss, w, x, "exact")
    want = theirs.multiply(state, w, 0.0, True, False, None)
    assert_close(ours.multiply(w), want, 1e-6)
