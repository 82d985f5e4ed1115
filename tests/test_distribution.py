"""Eight devices, and two processes, against one device."""

import functools
import re
import socket
import subprocess
import sys
from pathlib import Path

import arrangements
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import kfac_lite
from kfac_lite._transformation import example

every_level = pytest.mark.parametrize("level", [1, 2, 3, "adaptive"])
reference = arrangements.on_one_device
COLLECTIVE = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)"


@every_level
def test_pmap(level):
    toys.assert_close(arrangements.with_pmap(level)[0], reference(level))


@every_level
@pytest.mark.parametrize("check_vma", [False, True])
def test_shard_map(level, check_vma):
    params, _ = arrangements.with_shard_map(level, check_vma)
    toys.assert_close(params, reference(level))


@every_level
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("layout", ["REPLICATED", "FSDP", "TENSOR"])
def test_jit_on_a_mesh(level, kind, layout):
    specs = getattr(arrangements, layout)
    params, state = arrangements.with_jit(level, AxisType[kind], specs)
    toys.assert_close(params, reference(level))
    moments = state.last_update if level == "adaptive" else state[0].first_moment
    for spec, *arrays in zip(*map(jax.tree.leaves, (specs, params, moments))):
        for x in arrays:
            assert x.sharding.is_equivalent_to(x.sharding.update(spec=spec), x.ndim)


@pytest.mark.parametrize("shapes", [[(4, 8), (8, 4)], [(4,)]], ids=["mlp", "vector"])
def test_pmap_on_a_model_with_one_kind_of_parameter(shapes):
    """An empty array for the missing kind would crash the compiler of jax 0.11."""

    def loss_fn(params, x):
        for w in params:
            x = jnp.tanh(x @ w if w.ndim == 2 else x * w)
        return kfac_lite.losses.l2_loss(x).mean()

    def step(axis, params, x):
        tx = kfac_lite.kfac(1e-2, loss_fn, x, estimator="empirical", axis_name=axis)
        grads = kfac_lite.parallel.mean(jax.grad(loss_fn)(params, x), axis or ())
        return tx.update(grads, tx.init(params), params, batch=x)[0]

    params, x = [toys.normal(*shape) for shape in shapes], toys.normal(16, 4)
    mapped = jax.pmap(functools.partial(step, "data"), "data", in_axes=(None, 0))
    got = kfac_lite.parallel.first(mapped(params, x.reshape(8, 2, 4)))
    toys.assert_close(got, jax.jit(functools.partial(step, None))(params, x))


def test_a_step_does_not_cut_the_parameters_over_the_datas_axis():
    """This head's columns divide among all the devices, as a real model's do."""
    mesh, tx = arrangements.make_mesh(model=2), arrangements.optimizer(3)
    params = arrangements.put(toys.make_params(classes=8), mesh, arrangements.TENSOR)
    batch = arrangements.put(toys.make_batch(), mesh, P("data"))
    step = jax.jit(toys.make_step(tx)).lower(params, tx.init(params), batch).compile()
    after, state = step.output_shardings
    for shardings in (after, state[0].first_moment):
        assert jax.tree.map(lambda x: x.spec, shardings) == arrangements.TENSOR


def data_parallel(level, mapped, devices=None, **options):
    """Returns a step, and arguments for it."""
    mesh = arrangements.make_mesh(devices=devices)
    tx = toys.optimizer(level, axis_name="data" if mapped else None, **options)
    params = arrangements.put(toys.make_params(), mesh, P())
    batch = arrangements.put(toys.make_batch(32), mesh, P("data"))
    step = jax.jit(toys.make_step(tx))
    if mapped:
        step = arrangements.shard_mapped(tx, mesh, check_vma=False)
    return step, (params, tx.init(params), batch)


def collective_floats(text):
    """Counts the numbers that a compiled program's collectives carry."""
    results = re.findall(r"= (.*)" + COLLECTIVE, text)
    shapes = [s for result, _ in results for s in re.findall(r"\[([\d,]*)\]", result)]
    return sum(np.prod([int(n) for n in s.split(",") if n], dtype=int) for s in shapes)


def unconditional(text, name="ENTRY"):
    """Returns what a compiled program runs outside branches, where refreshes are."""
    body = text[text.index(f"\n{name} ") :].split("\n}")[0]
    called = re.findall(r"(?:calls|to_apply|body|condition)=(%[\w.-]+)", body)
    return body + "".join(unconditional(text, x) for x in called)


@toys.levels
@pytest.mark.parametrize("mapped", [False, True])
def test_only_a_refresh_or_a_shared_stack_adds_collectives(level, mapped):
    step, arguments = data_parallel(level, mapped)
    text = step.lower(*arguments).compile().as_text()
    gradient = toys.flat(arguments[0]).size
    # The swap cannot tell the head from the hidden layer, so they share a padded stack.
    every_step = gradient + (2 * 8 * 8 if level == 1 else 0)
    assert (
        collective_floats(unconditional(text)) == every_step < collective_floats(text)
    )


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    ("devices", "rule"), [(1, "rms"), (2, "rms"), (4, "rms"), (8, "rms"), (2, "auto")]
)
def test_each_device_factorises_its_share(devices, rule, mapped):
    def loss_fn(params, x):
        for w in params:
            x = jnp.tanh(x @ w)
        return kfac_lite.losses.l2_loss(x).mean()

    mesh = arrangements.make_mesh(devices=devices)
    params = arrangements.put([toys.normal(5, 5)] * 8, mesh, P())
    x = arrangements.put(toys.normal(16, 5), mesh, P("data"))
    axis = "data" if mapped else None
    tx = kfac_lite.kfac(1e-2, loss_fn, x, step_rule=rule, axis_name=axis)

    def update(params, state, x):
        return tx.update(params, state, params, batch=x)

    if mapped:
        specs = {"in_specs": (P(), P(), P("data")), "out_specs": P()}
        update = jax.shard_map(update, mesh=mesh, **specs)
    text = jax.jit(update).lower(params, tx.init(params), x).compile().as_text()
    # A CPU loops over its matrices.
    assert len(re.findall(r"custom-call.*potrf", text)) == 1
    loops = re.findall(r"= \(.*f32\[(\d+),5,5\].*\) while\(", text)
    assert loops == [str(16 // devices)]


def test_devices_draw_different_labels():
    def loss_fn(w, x):
        return kfac_lite.losses.l2_loss(x @ w).mean()

    # One row gives a G of rank 1, and so would eight equal ones with equal labels.
    w, x = jnp.ones((1, 8)), jnp.ones((8, 1, 1))
    tx = kfac_lite.kfac(1e-2, loss_fn, x[0], axis_name="data")
    step = jax.pmap(lambda x: tx.update(w, tx.init(w), w, batch=x)[1], "data")
    (factors,) = kfac_lite.parallel.first(step(x))[0].estimates.factors.values()
    assert np.linalg.matrix_rank(factors["G"][0], rtol=1e-5) == 8


@every_level
def test_a_non_finite_value_on_one_device_is_skipped_by_all(level):
    tx, params = arrangements.optimizer(level, axis_name="data"), toys.make_params()
    batch = jax.tree.map(lambda x: x.reshape(8, 2, *x.shape[1:]), toys.make_batch())
    bad = batch | {"x": batch["x"].at[5, 0, 0].set(np.nan)}

    @functools.partial(jax.pmap, axis_name="data")
    def step(for_gradient, for_statistics):
        grads = jax.lax.pmean(jax.grad(toys.loss)(params, for_gradient), "data")
        updates, state = tx.update(grads, tx.init(params), params, batch=for_statistics)
        return updates, state, kfac_lite.diagnostics(state)

    for for_gradient in (bad, batch):
        result = step(for_gradient, bad)
        assert toys.is_finite(result)
        assert all((x == x[0]).all() for x in map(np.asarray, jax.tree.leaves(result)))
        report = kfac_lite.parallel.first(result[2])
        assert report.skipped_steps == (for_gradient is bad)
        assert report.skipped_statistics == (for_gradient is batch and level != 1)


@pytest.mark.parametrize("way", ["checked", "unchecked", "pmap"])
def test_a_forgotten_axis_name_is_refused(way):
    tx, params, mesh = toys.optimizer(3), toys.make_params(), arrangements.make_mesh()
    arguments = params, tx.init(params), toys.make_batch()
    step = arrangements.shard_mapped(tx, mesh, check_vma=way == "checked")
    if way == "pmap":
        step = jax.pmap(arrangements.mapped_step(tx), "data")
        arguments = kfac_lite.parallel.replicate(arguments)
    with pytest.raises(ValueError, match="Name it in `axis_name`"):
        step(*arguments)


def test_devices_may_train_separate_models():
    tx, params = toys.optimizer(3, axis_name=()), toys.make_params()
    batches = [toys.make_batch(seed=i) for i in range(2)]
    found, _ = jax.pmap(toys.make_step(tx), in_axes=(None, None, 0))(
        params, tx.init(params), jax.tree.map(lambda *x: np.stack(x), *batches)
    )
    want, _ = toys.train(tx, 1, batch=batches[1])
    toys.assert_close(jax.tree.map(lambda x: x[1], found), want, 1e-3)


def run_two_processes(folder, hosts):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = Path(__file__).parent / "one_of_two_processes.py"
    processes = [
        subprocess.Popen([sys.executable, script, address, str(i), folder, hosts])
        for i in range(2)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_hosts_with_unequal_devices_measure_the_first_ones_example(tmp_path):
    run_two_processes(tmp_path, "unequal")
    (first,) = arrangements.on_an_example(0, "jit", jax.devices()[:1])
    for i in range(2):
        toys.assert_close(np.load(tmp_path / f"{i}.npz")["factors"], [first] * (1 + i))


def test_a_callback_for_the_example_says_that_it_needs_the_cpu(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(example, "_fewest_devices_on_a_host", lambda: 4)
    devices, before = jax.devices()[:2], jax.config.jax_platforms
    jax.config.update("jax_platforms", "cuda")
    try:
        with pytest.raises(ValueError, match="Add `cpu` to the end of JAX_PLATFORMS"):
            arrangements.on_an_example(0, "jit", devices)
    finally:
        jax.config.update("jax_platforms", before)


def test_two_processes(tmp_path):
    run_two_processes(tmp_path, "equal")
    for i in range(2):
        results = np.load(tmp_path / f"{i}.npz")
        assert results["host_mean"] == 0.5
        names = [
            name for name in results if name.split()[0] in ("1", "2", "3", "adaptive")
        ]
        assert len(names) == 6
        for name in names:
            level = name.split()[0]
            want = reference(int(level) if level.isdigit() else level)
            toys.assert_close(results[name], want)

    # Each host has an example batch of its own. One program measures the first host's.
    one = jax.devices()[:1]
    first, second = (arrangements.on_an_example(i, "jit", one)[0] for i in range(2))
    for i in range(2):
        results = np.load(tmp_path / f"{i}.npz")
        toys.assert_close(results["example jit"], [first] * 2)
        toys.assert_close(results["example pmap"], [first] * 2)
        for way in ("jit", "explicit", "eager"):
            toys.assert_close(results[f"example {way}, one device of each"], first)
    toys.assert_close(results["example alone"], [second] * 2)
