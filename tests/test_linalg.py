"""Every public function against dense NumPy and SciPy algebra."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from kfac_lite import linalg

SEEDS = range(3)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def close(got, expected, tolerance=1e-9):
    assert np.shape(got) == np.shape(expected)
    atol = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(got, expected, rtol=0, atol=atol, equal_nan=False)


def psd(rng, n, stack=(), rank=None):
    root = rng.normal(size=(*stack, n, rank or 2 * n))
    return root @ root.mT


def damped_stack(seed):
    """Returns two matrices of a random size and scale, their damping, and the sum."""
    rng = np.random.default_rng(seed)
    n, scale = [1, 4, 9][seed], 10.0 ** rng.integers(-12, 12)
    matrices, damping = scale * psd(rng, n, (2,)), scale * rng.uniform(size=2)
    return matrices, damping, matrices + damping[:, None, None] * np.eye(n)


def kron(factors):
    return functools.reduce(np.kron, factors)


def jit(function, **options):
    return jax.jit(functools.partial(function, **options))


@pytest.mark.parametrize("seed", SEEDS)
def test_eigh(seed):
    matrices, _, _ = damped_stack(seed)
    values, vectors = jax.jit(linalg.eigh)(matrices)
    close(values, np.linalg.eigvalsh(matrices))
    close(vectors * values[:, None] @ vectors.mT, matrices)


def test_eigh_contains_a_non_finite_matrix():
    stack = np.array([[[np.inf, 0], [0, 1]], [[2, 1], [1, 2]], [[0, 0], [0, 0]]])
    values, vectors = jax.jit(linalg.eigh)(stack)
    np.testing.assert_allclose(values, [[np.nan, np.nan], [1, 3], [0, 0]])
    np.testing.assert_array_equal(vectors[0], np.eye(2))


@pytest.mark.parametrize("method", ["cholesky", "eigh"])
@pytest.mark.parametrize("seed", SEEDS)
def test_inverse_and_solve(seed, method):
    matrices, damping, damped = damped_stack(seed)
    rhs = np.random.default_rng(seed).normal(size=(*matrices.shape[:2], 3))
    solve = jit(linalg.solve, method=method)

    close(jit(linalg.inverse, method=method)(matrices, damping), np.linalg.inv(damped))
    for b in (rhs, rhs[0, :, 0]):
        close(solve(matrices, b, damping), np.linalg.solve(damped, b))


def test_the_inverse_as_an_accelerator_computes_it(monkeypatch):
    monkeypatch.setattr(
        jax.lax, "platform_dependent", lambda *args, default, **_: default(*args)
    )
    matrices, damping, damped = damped_stack(0)
    close(linalg.inverse(matrices, damping), np.linalg.inv(damped))
    close(linalg.inverse(matrices[0], damping[0]), np.linalg.inv(damped[0]))


@pytest.mark.parametrize("seed", SEEDS)
def test_powers_and_roots(seed):
    matrices, damping, damped = damped_stack(seed)

    def power(exponent):
        return np.array(
            [scipy.linalg.fractional_matrix_power(m, exponent) for m in damped]
        )

    for exponent in (-1.0, -0.25, 0.0, 0.5, 2.0):
        close(jax.jit(linalg.power)(matrices, exponent, damping), power(exponent))
    for method in ("eigh", "newton_schulz"):
        close(jit(linalg.inverse_root, method=method)(matrices, damping), power(-0.5))
    whitener = jax.jit(linalg.inverse_cholesky)(matrices, damping)
    close(whitener, np.linalg.inv(np.linalg.cholesky(damped)))


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize("method", ["eigh", "newton_schulz"])
def test_float32_roots_of_an_ill_conditioned_matrix(method, scale):
    basis, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(32, 32)))
    values = scale * np.logspace(-4, 0, 32)
    root = linalg.inverse_root(np.float32(basis * values @ basis.T), method=method)
    assert root.dtype == jnp.float32
    close(root, basis * values**-0.5 @ basis.T, 2e-3)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)]
)
def test_a_singular_matrix_gets_the_pseudo_inverse(dtype, tolerance):
    matrices = psd(np.random.default_rng(0), 6, (20,), rank=3)
    expected = np.linalg.pinv(matrices, rcond=1e-12, hermitian=True)
    matrices = matrices.astype(dtype)

    close(linalg.inverse(matrices, method="eigh"), expected, tolerance)
    close(
        linalg.solve(matrices, np.ones(6), method="eigh"), expected.sum(-1), tolerance
    )
    root = linalg.inverse_root(matrices)
    close(root @ root, expected, tolerance)


@pytest.mark.parametrize("matrix", [np.zeros((2, 2)), np.diag([1.0, 0.0])])
def test_methods_that_need_a_definite_matrix_give_nan(matrix):
    assert np.isnan(linalg.inverse(matrix)).any()
    assert np.isnan(linalg.solve(matrix, np.ones(2))).any()
    assert np.isnan(linalg.inverse_cholesky(matrix)).any()
    assert np.isnan(linalg.inverse_root(matrix, method="newton_schulz")).any()


def test_a_zero_matrix():
    zero = np.zeros((2, 2))
    close(linalg.inverse(zero, method="eigh"), zero)
    close(linalg.inverse(zero, 4.0), np.eye(2) / 4)
    close(linalg.inverse_root(zero, 4.0, "newton_schulz"), np.eye(2) / 2)
    close(linalg.orthogonalize(zero), zero)
    assert linalg.tnt_scale([zero, zero]) == 0
    for norm in ("trace", "frobenius", "spectral"):
        inverses = linalg.pi_adjusted_inverses([zero, 7 * np.eye(2)], 4.0, norm)
        close(kron(inverses), np.eye(4) / 4)


def test_half_precision_is_factorised_in_float32():
    inverse = linalg.inverse(jnp.array([[2, 1], [1, 2]], jnp.bfloat16), 1.0)
    assert inverse.dtype == jnp.float32
    close(inverse, np.array([[3, -1], [-1, 3]]) / 8, 1e-6)


@pytest.mark.parametrize("shape", [(4, 7), (7, 4)])
def test_orthogonalize_approaches_the_polar_factor(shape):
    u, _, vt = np.linalg.svd(np.random.default_rng(0).normal(size=shape), False)
    matrix = u * [1.0, 0.1, 0.02, 0.0021] @ vt

    close(
        jit(linalg.orthogonalize, steps=9)(matrix), scipy.linalg.polar(matrix)[0], 1e-2
    )
    got = jax.jit(linalg.orthogonalize)(np.float32([1e-30 * matrix, 1e30 * matrix]))
    close(u.T @ got @ vt.T, np.array([np.eye(4)] * 2), 0.05)
    rough = jit(linalg.orthogonalize, dtype=jnp.bfloat16)(u * [1, 0.5, 0.2, 0.1] @ vt)
    close(rough, u @ vt, 0.3)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_kronecker_products(count):
    rng = np.random.default_rng(count)
    sizes = rng.permutation([2, 3, 4, 1])[:count]
    factors = [rng.normal(size=(n, n)) for n in sizes]
    x, values = rng.normal(size=(2, *sizes))
    dense = kron(factors)

    for v in (x, x.ravel()):
        for transpose, matrix in [(False, dense), (True, dense.T)]:
            got = jit(linalg.kron_multiply, transpose=transpose)(factors, v)
            close(got, (matrix @ v.ravel()).reshape(v.shape))
        got = jax.jit(linalg.kron_eigen_multiply)(factors, values, v)
        close(got, (dense * values.ravel() @ dense.T @ v.ravel()).reshape(v.shape))


def test_kronecker_products_with_stacks_and_identities():
    rng = np.random.default_rng(0)
    a, c = rng.normal(size=(5, 2, 2)), rng.normal(size=(4, 4))
    x = rng.normal(size=(5, 2, 3, 4))
    expected = [kron([a[i], np.eye(3), c]) @ x[i].ravel() for i in range(5)]
    close(linalg.kron_multiply([a, None, c], x), np.reshape(expected, x.shape))


def test_flat_eigenvalues_go_with_a_shaped_vector():
    x = np.arange(6.0).reshape(2, 3)
    close(linalg.kron_eigen_multiply([np.eye(2), np.eye(3)], x.ravel(), x), x**2)


NORMS = {
    "trace": lambda m: np.trace(m) / len(m),
    "frobenius": lambda m: np.linalg.norm(m) / np.sqrt(len(m)),
    "spectral": lambda m: np.linalg.norm(m, 2),
}


@pytest.mark.parametrize("norm", NORMS)
def test_pi_adjustment_is_that_of_martens_and_grosse(norm):
    rng = np.random.default_rng(0)
    a, g = 100 * psd(rng, 3), psd(rng, 4, rank=2)
    pi = np.sqrt(NORMS[norm](a) / NORMS[norm](g))
    expected = [a + pi * 0.3 * np.eye(3), g + 0.3 / pi * np.eye(4)]

    for got, factor in zip(
        jit(linalg.pi_adjusted_factors, norm=norm)([a, g], 0.09), expected
    ):
        close(got, factor)
    for method in ("cholesky", "eigh"):
        got = jit(linalg.pi_adjusted_inverses, norm=norm, method=method)([a, g], 0.09)
        close(kron(got), np.linalg.inv(kron(expected)))


@pytest.mark.parametrize("count", [1, 2, 3])
def test_pi_adjustment_adds_the_damping_however_the_scale_is_split(count):
    rng = np.random.default_rng(count)
    factors = [psd(rng, n) for n in range(2, 2 + count)]
    scales = np.exp(rng.normal(size=count) * 10)
    scales /= scales.prod() ** (1 / count)
    adjust = jax.jit(linalg.pi_adjusted_factors)

    damped = adjust(factors, 0.5)

    added = kron([d - f for d, f in zip(damped, factors)])
    close(added, 0.5 * np.eye(len(added)))
    close(kron(adjust([s * f for s, f in zip(scales, factors)], 0.5)), kron(damped))


@pytest.mark.parametrize("count", [1, 2, 3])
def test_tnt_is_exact_for_a_gradient_of_rank_one(count):
    rng = np.random.default_rng(count)
    vectors = [rng.normal(size=n) for n in range(2, 2 + count)]
    gradient = functools.reduce(np.multiply.outer, vectors)
    unfolded = [np.moveaxis(gradient, i, 0).reshape(i + 2, -1) for i in range(count)]
    factors = [u @ u.T for u in unfolded]
    close(
        jax.jit(linalg.tnt_scale)(factors) * kron(factors), np.outer(gradient, gradient)
    )


@pytest.mark.parametrize("arrangement", ["one device", "mesh", "pmap", "shard_map"])
def test_map_stacked_makes_one_call_a_size(arrangement):
    rng = np.random.default_rng(0)
    matrices = {"a": psd(rng, 3), "b": psd(rng, 2, (3,)), "c": psd(rng, 3, (2, 4))}
    damping = {"a": 0.5, "b": 2.0, "c": rng.uniform(size=(2, 4))}
    mesh, calls = jax.sharding.Mesh(jax.devices()[:4], "i"), []

    def invert(stack, damping):
        calls.append(stack.shape)
        return linalg.inverse(stack, damping), damping

    def run(matrices, **where):
        return linalg.map_stacked(invert, matrices, damping, **where)

    mapped = functools.partial(run, axis_name="i")
    if arrangement == "pmap":
        stacked = jax.pmap(lambda _: mapped(matrices), "i")(np.zeros(4))
        got = jax.tree.map(lambda x: np.asarray(x)[-1], stacked)
    elif arrangement == "shard_map":
        whole = {"in_specs": jax.P(), "out_specs": jax.P()}
        got = jax.jit(jax.shard_map(mapped, mesh=mesh, **whole))(matrices)
    else:
        got = jit(run, mesh=mesh if arrangement == "mesh" else None)(matrices)

    counts = (9, 3) if arrangement == "one device" else (3, 1)
    assert calls == [(counts[0], 3, 3), (counts[1], 2, 2)]
    for name, matrix in matrices.items():
        shift = np.multiply.outer(damping[name], np.eye(matrix.shape[-1]))
        close(got[name][0], np.linalg.inv(matrix + shift))
        close(got[name][1], np.broadcast_to(damping[name], matrix.shape[:-2]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.inverse(np.ones((2, 3))), r"square.*\(2, 3\)"),
        (lambda: linalg.inverse(np.eye(2), method="lu"), "`method`.*'lu'"),
        (lambda: linalg.solve(np.eye(2), np.ones(3)), "`rhs`"),
        (lambda: linalg.pi_adjusted_factors([np.eye(2)], 1.0, "max"), "`norm`"),
        (lambda: linalg.kron_multiply([np.eye(2)] * 2, np.ones((2, 3))), "do not fit"),
        (lambda: linalg.orthogonalize(np.ones(2)), "matrices"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    "function",
    [linalg.eigh, linalg.inverse, linalg.inverse_root, lambda x: linalg.solve(x, x[0])],
)
def test_a_cpu_factorises_one_matrix_at_a_time(function):
    """Batched calls can deadlock jaxlib 0.10.2."""
    traced = jax.jit(function).trace(jnp.ones((2, 3, 40, 40)))
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    operands = re.findall(r"custom_call @lapack.* : \(tensor<(\w+)>", text)
    assert set(operands) == {"40x40xf64"}
