"""What a release stored opens in this one, and goes on as it would have."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import arrangements
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import released_runs as runs
import scipy.linalg
import toys
import wide_model
from flax import serialization, traverse_util
from released_runs import ENDS_AT, SAVED_AT

import kfac_lite
from kfac_lite._kfac import budget

pytestmark = pytest.mark.filterwarnings("ignore:These matrices")
FORMAT_1 = Path(__file__).parent / "state_format_1"


def read(name, folder=FORMAT_1):
    return serialization.msgpack_restore((folder / f"{name}.msgpack").read_bytes())


@functools.cache
def from_orbax():
    return runs.read_orbax(FORMAT_1 / "orbax")


def opened(name, tx):
    """Opens one run from both kinds of checkpoint, which must agree."""
    data = serialization.msgpack_serialize(read("saved")[name])
    start = runs.start(tx)
    run = serialization.from_bytes(start, data)
    toys.assert_same(kfac_lite.restore(start, from_orbax()[name]), run)
    return run


def movement(params, name):
    return toys.flat(params) - toys.flat(read("saved")[name]["params"])


def as_dict(tree):
    return serialization.msgpack_restore(serialization.to_bytes(tree))


def as_format_4(tree):
    """Gives the average gradient and its weight the names that they have today."""
    if not isinstance(tree, dict):
        return tree
    if "weight" in (old := tree.get("first_moment", {})):
        tree = tree | {
            "first_moment": old["value"],
            "first_moment_weight": old["weight"],
        }
    return {name: as_format_4(x) for name, x in tree.items()}


@pytest.mark.parametrize("name", runs.FIXED)
def test_a_named_rule_takes_the_steps_that_its_release_took(name):
    tx = runs.FIXED[name]()
    run = runs.trainer(tx)(opened(name, tx), SAVED_AT, ENDS_AT)
    want = movement(read("reached")[name], name)
    toys.assert_close(movement(run["params"], name), want, 2e-3)
    assert kfac_lite.diagnostics(run["state"]).step == ENDS_AT


@pytest.mark.parametrize("name", runs.IMPROVING)
def test_a_default_run_opens_whole_and_goes_on_without_a_spike(name):
    tx = runs.IMPROVING[name]()
    run, old = opened(name, tx), read("saved")[name]["state"]
    new = as_dict(run["state"])
    old, new = (old, new) if name == "adaptive" else (old["0"], new["0"])
    old = as_format_4(old)
    for field in ("step", "key", "first_moment", "second_moment", "last_update"):
        for path, x in traverse_util.flatten_dict({0: old.get(field, {})}).items():
            toys.assert_same(traverse_util.flatten_dict({0: new[field]})[path], x)
    factors = new["estimates"]["factors"]
    for layer in ("a_shared", "b_unshared", "conv", "stack"):
        stored = old["estimates"]["factors"][layer]
        assert toys.flat(factors[layer]).any()
        # The swap folds two axes of three into their product, which has its own test.
        for part in ["axis2"] if "axis2" in stored else stored:
            toys.assert_same(factors[layer][part], stored[part])

    got = runs.trainer(tx)(run, SAVED_AT, ENDS_AT)["params"]
    want = read("reached")[name]
    moved, released = movement(got, name), movement(want, name)
    assert 0.3 < np.linalg.norm(moved) / np.linalg.norm(released) < 2
    batch = jax.tree.map(lambda *x: np.concatenate(x), *map(runs.make_batch, range(9)))
    assert runs.loss_at(2)(got, batch) < 1.1 * runs.loss_at(2)(want, batch) + 1e-3


@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize("name", runs.FIXED | runs.IMPROVING)
def test_the_sample_of_a_later_format_opens_whole(name, version):
    folder = FORMAT_1.with_name(f"state_format_{version}")
    stored = read("saved", folder)[name]
    tx = (runs.FIXED | runs.IMPROVING)[name]()
    run = kfac_lite.restore(runs.start(tx), stored)
    found = traverse_util.flatten_dict(as_dict(run))
    # Format 3 has no use for first sizes, and derives each layer's mean curvature.
    derived = {"cache", "format_version", "first_rms", "curvature"}
    if name == "adaptive" and version == 3:
        assert not stored["state"].pop("rounded_steps")  # Only `gauss_newton` set it.
    for path, x in traverse_util.flatten_dict(as_format_4(stored)).items():
        folded = path not in found and name == "auto 1" and path[-1].startswith("axis")
        if derived.isdisjoint(path) and not folded:
            np.testing.assert_array_equal(found[path], x, str(path))
    if name == "natural ekfac":  # Its state has every part.
        got = runs.trainer(tx)(run, SAVED_AT, ENDS_AT)["params"]
        moved, want = (
            toys.flat(x) - toys.flat(stored["params"])
            for x in (got, read("reached", folder)[name])
        )
        toys.assert_close(moved, want, 2e-3)


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize("name", runs.EXACT)
def test_gauss_newton_goes_on_from_what_a_release_stored(name, version):
    stored, want = read(name, FORMAT_1.with_name(f"state_format_{version}")).values()
    tx = runs.EXACT[name]()
    run = kfac_lite.restore(runs.start(tx), stored)
    for field in ("step", "last_update", "rule", "rejected_steps"):
        toys.assert_same(run["state"].fields[field], stored["state"][field])
    train = runs.trainer(tx)
    if name == "spring":
        got, start = (toys.flat(x["params"]) for x in (train(run, 3, 6), stored))
        toys.assert_close(got - start, toys.flat(want) - start, 2e-3)
    loss = functools.partial(runs.loss_at(2), batch=runs.make_batch(99))
    assert loss(train(run, 3, 60)["params"]) < loss(stored["params"]) / 2


def test_layers_of_one_shape_get_their_own_eigenbases_and_activity():
    old = read("saved")["auto ekfac"]["state"]["0"]
    state = opened("auto ekfac", runs.IMPROVING["auto ekfac"]())["state"][0]
    places = {
        "a_shared": ("a_shared", slice(0, 1)),
        "b_unshared": ("b_unshared", slice(0, 1)),
        "c_shared": ("a_shared", slice(1, 2)),
        "stack": ("a_shared", slice(2, 4)),
    }
    for layer, (group, span) in places.items():
        stacks = old["estimates"]["preconditioners"][group]
        want = {part: x[span] for part, x in stacks.items()}
        toys.assert_same(state.estimates.eigenbases[layer], want)
    # Format 1 has a_shared, c_shared, the two of stack, b_unshared and conv.
    want = old["usual_sizes"]["logarithms"][[0, 4, 1, 5]]
    toys.assert_same(state.usual_activity.logarithms[:4], want)


@pytest.mark.parametrize("way", ["flax", "state", "optimizer"])
def test_an_nnx_optimizer_takes_the_steps_that_its_release_took(nnx, way):
    model, optimizer, train = runs.nnx_run(nnx)
    stored = (read("saved") if way == "flax" else from_orbax())["nnx"]
    nnx.update(model, kfac_lite.restore(nnx.state(model), stored["model"]))
    target = optimizer if way == "optimizer" else nnx.state(optimizer)
    nnx.update(optimizer, nnx.state(kfac_lite.restore(target, stored["optimizer"])))
    start = toys.flat(nnx.state(model))
    train(SAVED_AT, ENDS_AT)
    want = toys.flat(read("reached")["nnx"]) - start
    toys.assert_close(toys.flat(nnx.state(model)) - start, want, 2e-3)


@pytest.mark.parametrize("name", toys.STORED_KINDS)
def test_this_format_resumes_bit_for_bit(name, tmp_path):
    tx = toys.variant(*toys.STORED_KINDS[name])
    step = jax.jit(toys.make_step(tx))

    def run(carry, steps):
        for i in steps:
            carry = step(*carry, toys.make_batch(seed=i))
        return carry

    blank = toys.make_params(), tx.init(toys.make_params())
    saved = run(blank, range(41))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        with_target = checkpointer.restore(tmp_path / "run", blank)
    without = runs.read_orbax(tmp_path / "run")
    want = run(saved, range(41, 60))
    for restored in (
        with_target,
        kfac_lite.restore(jax.eval_shape(lambda: blank), without),
        serialization.from_bytes(blank, serialization.to_bytes(saved)),
    ):
        toys.assert_same(run(restored, range(41, 60)), want)

    first = serialization.from_bytes(blank, (FORMAT_1 / f"{name}.msgpack").read_bytes())
    params, state = run(first, range(9, 20))
    assert kfac_lite.diagnostics(state).step == 20
    assert toys.loss(params, toys.make_batch()) < toys.loss(first[0], toys.make_batch())


@pytest.mark.parametrize("name", toys.STORED_KINDS)
def test_format_1_opens_with_padded_and_wide_layers(name):
    tx, params = wide_model.optimizer(name)
    target = jax.eval_shape(tx.init, params)
    state = kfac_lite.restore(target, wide_model.format_1_state(name))
    assert jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, target)
    estimates = (state if name == "adaptive" else state[0]).estimates
    assert toys.flat(estimates.factors["params/Dense_3/kernel"]).any()


@pytest.mark.parametrize("sample", ["whole", "diagonal"])
@pytest.mark.parametrize(("ndim", "limit"), [(2, 13), (3, 100), (4, None)])
def test_a_kernels_factor_for_each_axis_is_folded_into_their_product(
    sample, ndim, limit, monkeypatch
):
    """The samples are of the swap. In one, the factor of axis 2 is a diagonal."""
    stored, own = read("convolution")[sample], {"conv": jnp.ones((2, 2, 15, 12))}
    monkeypatch.setattr(budget, "_LEAST_BYTES", 2**30 if limit else 0)
    tx = kfac_lite.scale_by_kfac(max_factor_size=limit)
    state = kfac_lite.restore(tx.init(own), stored)
    old, new = stored["estimates"]["factors"]["conv"], state.estimates.factors["conv"]
    toys.assert_same(new["axis3"], old["axis3"])
    toys.assert_same(state.first_moment, stored["first_moment"]["value"])
    toys.assert_same(state.estimates.weights, stored["estimates"]["weights"])

    axes = [old[f"axis{i}"][0] for i in range(3)]
    want = functools.reduce(np.kron, [np.diag(x) if x.ndim == 1 else x for x in axes])
    want *= np.trace(old["axis3"][0]) / np.trace(want)
    got = new["axis0_axis1_axis2"]
    assert got.ndim == ndim
    blocks = got.reshape(-1, *got.shape[-2:]) if ndim > 2 else got.reshape(-1, 1, 1)
    kept = scipy.linalg.block_diag(*np.ones(blocks.shape))
    want = kept * np.pad(want, (0, len(kept) - len(want)))
    toys.assert_close(scipy.linalg.block_diag(*blocks), want)


def test_a_cache_of_another_layout_is_built_again():
    tx = toys.optimizer(3, step_rule="rms", statistics_period=64)
    params, state = toys.train(tx, 41)
    for spoil in (lambda c: c | {"layout": c["layout"] + 1}, lambda c: {"layout": 5}):
        stored = as_dict(state)
        stored["0"]["cache"] = spoil(
            jax.tree.map(lambda x: x * 0, stored["0"]["cache"])
        )
        restored = kfac_lite.restore(tx.init(params), stored)
        got, want = (toys.train(tx, 1, params, state=x) for x in (restored, state))
        toys.assert_close(got[0], want[0], 1e-6)
        assert got[1][0].cache.layout == state[0].cache.layout


def test_a_changed_block_keeps_its_moments_and_is_measured_before_use():
    options = {"step_rule": "rms", "estimator": "per_class"}
    params, state = toys.train(toys.optimizer(3, max_factor_size=4, **options), 41)
    tx = toys.optimizer(3, **options)
    restored = kfac_lite.restore(tx.init(params), as_dict(state))
    toys.assert_same(restored[0].first_moment, state[0].first_moment)
    got = toys.train(tx, 1, params, state=restored)[1][0].estimates.factors
    toys.assert_close(got, toys.train(tx, 1, params)[1][0].estimates.factors, 1e-6)


def test_copies_under_pmap_are_each_migrated():
    tx = runs.FIXED["rms ekfac"]()
    stored = jax.tree.map(lambda x: np.stack([x, x]), read("saved")["rms ekfac"])
    target = kfac_lite.parallel.replicate(runs.start(tx), jax.devices()[:2])
    got = kfac_lite.restore(target, stored)
    toys.assert_same(kfac_lite.parallel.first(got), opened("rms ekfac", tx))
    assert len({x.sharding for x in jax.tree.leaves((got, target))}) == 1


READER = """
import sys, jax, kfac_lite, released_runs as runs
from flax import serialization
assert jax.device_count() == 1
target = [jax.eval_shape(lambda: runs.start(runs.FIXED["rms 3"]()))] * 3
found = kfac_lite.restore(target, runs.read_orbax(sys.argv[1]))
sys.stdout.buffer.write(serialization.to_bytes(found))
"""


def test_orbax_opens_every_format_on_fewer_devices_than_wrote_it(tmp_path):
    folders = [FORMAT_1.with_name(f"state_format_{i}") for i in (1, 2, 3)]
    stored = [read("saved", folder)["rms 3"] for folder in folders]
    on_eight = arrangements.put(stored, arrangements.make_mesh(), jax.P())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", on_eight)
    here = Path(__file__).parent
    command = sys.executable, "-c", READER, tmp_path / "run"
    paths = os.pathsep.join(map(str, (here, here.parent)))
    env = os.environ | {"PYTHONPATH": paths, "JAX_PLATFORMS": "cpu"}
    found = subprocess.check_output(command, env=env | {"JAX_NUM_CPU_DEVICES": "1"})
    want = kfac_lite.restore([runs.start(runs.FIXED["rms 3"]())] * 3, stored)
    toys.assert_same(serialization.msgpack_restore(found), as_dict(want))


def newer(stored):
    return stored | {"0": stored["0"] | {"format_version": np.int32(7), "new": 1}}


def shortened(*path):
    def change(stored):
        flat = traverse_util.flatten_dict(stored, keep_empty_nodes=True)
        return traverse_util.unflatten_dict(flat | {("0", *path): flat["0", *path][:1]})

    return change


PARAMS = toys.make_params()
RMS = toys.optimizer(3, step_rule="rms")
REFUSALS = {
    "version 7.*version 4.*Upgrade": (RMS, PARAMS, newer),
    "'head'.*shape": (RMS, toys.make_params(classes=5), dict),
    "'extra'.*not stored": (RMS, PARAMS | {"extra": jnp.ones(2)}, dict),
    '"rms".*"orthogonal"': (toys.optimizer(3, step_rule="orthogonal"), PARAMS, dict),
    "damaged.*'key' has shape": (RMS, PARAMS, shortened("key")),
    "damaged.*weights": (RMS, PARAMS, shortened("estimates", "weights")),
    "damaged.*logarithms": (RMS, PARAMS, shortened("usual_activity", "logarithms")),
    "damaged.*key": (
        RMS,
        PARAMS,
        lambda x: x | {"0": {k: v for k, v in x["0"].items() if k != "key"}},
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_state_that_is_not_this_optimizers_is_refused(message):
    tx, params, change = REFUSALS[message]
    stored = change(as_dict(RMS.init(PARAMS)))
    for open_ in (kfac_lite.restore, serialization.from_state_dict):
        with pytest.raises(ValueError, match=message):
            open_(tx.init(params), stored)


def test_other_trees_and_optimizers_are_refused():
    stored = as_dict(RMS.init(PARAMS))
    with pytest.raises(ValueError, match=r'"rms".*adaptive_kfac'):
        kfac_lite.restore(toys.variant(3, None).init(PARAMS), stored["0"])
    with pytest.raises(ValueError, match="same Optax wrappers"):
        kfac_lite.restore(optax.MultiSteps(RMS, 2).init(PARAMS), stored)
    with pytest.raises(ValueError, match=r"'scale'.*no place"):
        tx = toys.optimizer(1)
        kfac_lite.restore(tx.init(PARAMS | {"scale": None}), as_dict(tx.init(PARAMS)))


def test_update_refuses_another_rule_even_under_jit():
    with pytest.raises(ValueError, match=r'"rms".*"orthogonal"'):
        toys.train(toys.optimizer(3, step_rule="orthogonal"), state=RMS.init(PARAMS))
