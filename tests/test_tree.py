"""Pytree utilities against NumPy on flat arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kfac_lite import tree

KEY = jax.random.key(0)


def random_tree(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return {"b": scale * rng.normal(size=3), "w": scale * rng.normal(size=(2, 4))}


def flat(x):
    return np.concatenate([np.ravel(x["b"]), np.ravel(x["w"])])


@pytest.mark.parametrize(("start", "first"), [(0, 0), (2, 2), (9, 3), (-1, 0)])
def test_slice_at_a_traced_start_stays_inside(start, first):
    data = {"x": np.arange(10).reshape(5, 2), "y": np.arange(5)}
    got = jax.jit(lambda i: tree.slice_leading(data, i, 2))(start)
    for name, rows in data.items():
        np.testing.assert_array_equal(got[name], rows[first : first + 2])


def test_merge_leading_keeps_row_major_order():
    x = np.arange(24).reshape(2, 3, 4)
    got = jax.jit(tree.merge_leading)([x, x[..., :0]])
    np.testing.assert_array_equal(got[0], np.vstack([x[0], x[1]]))
    assert got[1].shape == (6, 0)
    np.testing.assert_array_equal(tree.merge_leading(x, 3), np.arange(24))


@pytest.mark.parametrize("independent", [False, True])
def test_shuffle_moves_all_leaves_alike(independent):
    index = np.arange(30).reshape(5, 6)
    data = {"index": index, "x": np.stack([index, -index], -1)}

    got = jax.jit(lambda k: tree.shuffle(k, data, (0, 1), independent=independent))(KEY)

    np.testing.assert_array_equal(got["x"][..., 1], -got["index"])
    assert sorted(got["index"].ravel().tolist()) == list(range(30))
    rows, columns = np.divmod(np.asarray(got["index"]), 6)
    assert (rows[:, 0] != np.arange(5)).any()
    assert (columns[0] != np.arange(6)).any()
    assert (rows == rows[:, :1]).all() == independent
    assert (columns == columns[:1]).all() == independent


@pytest.mark.parametrize("axes", [1, -2, (0, 2), (2, 0)])
def test_shuffle_leaves_other_axes_alone(axes):
    coordinates = list(np.indices((4, 5, 6)))
    got = tree.shuffle(KEY, coordinates, axes)
    moved = [i for i in range(3) if (got[i] != coordinates[i]).any()]
    assert moved == sorted(np.atleast_1d(axes) % 3)


def test_nans_are_counted_by_entry():
    clean = {"key": KEY, "step": 3, "x": jnp.array([jnp.inf, 0.0])}
    dirty = {**clean, "y": jnp.array([jnp.nan, 1, jnp.nan, 1], jnp.bfloat16)}
    check = jax.jit(lambda x: (tree.any_nan(x), tree.nan_fraction(x)))
    assert check(clean) == check({}) == (False, 0)
    assert check(dirty) == (True, 0.25)


def test_nbytes_of_arrays_shapes_keys_and_numbers():
    huge = jax.ShapeDtypeStruct((2**20, 2**20), jnp.bfloat16)
    assert tree.nbytes([np.ones(3), huge, KEY, 1.0, None]) == 24 + 2**41 + 8 + 4


@pytest.mark.parametrize("scale", [1.0, 1e30, 1e-30])
def test_norms_and_cosine_at_any_scale(scale):
    a, b = random_tree(0, scale), random_tree(1, scale)
    norms = jax.jit(tree.norms)(a)
    for name in a:
        np.testing.assert_allclose(norms[name], np.linalg.norm(a[name]), rtol=1e-5)
    cosine = flat(a) @ flat(b) / np.linalg.norm(flat(a)) / np.linalg.norm(flat(b))
    np.testing.assert_allclose(jax.jit(tree.cosine_similarity)(a, b), cosine, rtol=1e-5)


def test_zero_empty_and_non_finite_trees():
    a = random_tree(0)
    assert tree.cosine_similarity(a, random_tree(0, 0.0)) == 0
    assert np.isnan(tree.cosine_similarity(a, random_tree(0, np.nan)))
    assert tree.norms([np.zeros(2), np.zeros(0), np.array([np.inf, 1])]) == [
        0,
        0,
        np.inf,
    ]


def test_inner_products_and_weighted_sum():
    xs, ys = [random_tree(i) for i in range(3)], [random_tree(i) for i in (3, 4)]
    x, y = np.array([flat(t) for t in xs]), np.array([flat(t) for t in ys])
    weights = np.array([2.0, -1.0, 0.5])
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(tree.inner_products)(xs, ys), x @ y.T)
        np.testing.assert_allclose(tree.inner_products(xs), x @ x.T)
        np.testing.assert_allclose(
            flat(jax.jit(tree.weighted_sum)(xs, weights)), weights @ x
        )


def test_half_precision_is_reduced_in_float32():
    x = jnp.full(1000, 300, jnp.float16)
    np.testing.assert_allclose(tree.inner_products([x]), [[9e7]], rtol=1e-5)
    total = tree.weighted_sum([x, x], jnp.array([1001.0, -1000.0]))
    assert total.dtype == jnp.float16
    np.testing.assert_array_equal(total, x)


RAGGED = {"a": np.ones((4, 2)), "b": {"c": np.ones((3, 2))}}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: tree.shuffle(KEY, RAGGED),
            r"'b/c' has \(3,\) where leaf 'a' has \(4,\)",
        ),
        (lambda: tree.shuffle(KEY, RAGGED, 2), r"'a' has shape \(4, 2\)"),
        (lambda: tree.shuffle(KEY, RAGGED, (1, -1)), "distinct axes"),
        (lambda: tree.merge_leading(RAGGED), "'b/c'"),
        (lambda: tree.merge_leading(np.ones(2), 0), "`count`"),
        (lambda: tree.leading_size({}), "no leaves"),
        (lambda: tree.slice_leading(np.ones(4), 3, 2), "does not fit in 4 rows"),
        (lambda: tree.slice_leading(np.ones(4), 0, 5), "`size`"),
        (
            lambda: tree.cosine_similarity({"w": np.ones(2)}, {"w": 1.0}),
            "'w' has shapes",
        ),
        (lambda: tree.inner_products(RAGGED), "list of pytrees"),
        (lambda: tree.weighted_sum([RAGGED], [1, 2]), "one scalar for each"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
