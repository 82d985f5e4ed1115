"""The scientific races' method, and their hand-written peers."""

import json

import commands
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from toys import assert_close, normal

import kfac_lite
from benchmarks import science
from benchmarks.peers import gauss_newton, spring
from benchmarks.sciences import equations, lih
from benchmarks.sciences.problem import Entrant, Problem, Program
from examples import pinn, vmc
from examples.errors import UserError


@pytest.mark.usefixtures("float64")
def test_spring_solves_its_least_squares_problem():
    scores, energies, previous = normal(5, 8), normal(5, seed=1), normal(8, seed=2)
    centred = energies - energies.mean()
    rows = np.vstack([(scores - scores.mean(0)) / 5**0.5, 0.1 * np.eye(8)])
    want = np.linalg.lstsq(rows, np.r_[-centred / 5**0.5, 0.1 * 0.9 * previous])[0]
    assert_close(spring.direction(scores, centred, previous, 0.01, 0.9), want, 1e-9)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_gauss_newton_takes_the_damped_step_unless_it_goes_uphill(shape):
    a, b, x = normal(*shape), normal(shape[0], seed=1), jnp.zeros(shape[1])
    want = np.linalg.solve(a.T @ a + 0.3 * np.eye(len(x)), a.T @ b)
    moved, damping = gauss_newton.step(lambda x: a @ x - b, np.split(a, [1, 2]), x, 0.3)
    assert_close((moved, damping), (want, np.float64(0.1)), 1e-9)
    moved, damping = gauss_newton.step(lambda x: a @ x - b + 1e9 * x @ x, [a], x, 0.3)
    assert not moved.any() and damping > 0.3


@pytest.mark.usefixtures("float64")
def test_the_peers_jacobian_is_that_of_the_examples_loss():
    config = pinn.get_config()
    config.update(equation="burgers", widths=(3,), interior_points=8, boundary_points=4)
    problem, params = pinn.Problem(config), pinn.first_params((3,), 0)
    step = jax.jit(equations._by_hand(problem, {})[1])
    moved = optax.tree.sub(step(params, 50.0, 0)[0], params)

    @jax.jit
    def error(batch):
        product = kfac_lite.ggn_vector_product(problem.loss_fn, params, batch, moved)
        grads = jax.grad(problem.loss_fn)(params, batch)
        return optax.tree.add_scale(product, 50.0, moved), optax.tree.scale(-1, grads)

    assert_close(*error(jax.jit(problem.batch)(0)), 1e-9)


def test_gauss_newton_takes_the_steps_of_the_hand_written_spring():
    config = vmc.get_config()
    config.update(width=4, layers=1, determinants=1, batch_size=8)
    problem, walkers, energies = vmc.Problem(config), normal(8, 2, 3), normal(8)
    start = jax.jit(problem.model.init)(jax.random.key(0), walkers)
    values = {"learning_rate": 0.1, "steps": 9, "damping": 0.1, "momentum": 0.8}

    def moved(build):
        init, update = build(problem, values | {"norm": 0.02})
        carry, update = (start, init(start)), jax.jit(update)
        for scale in (1, -0.1, 0.5):
            carry = update(*carry, walkers, scale * (energies - energies.mean()))
        return optax.tree.sub(carry[0], start)

    assert_close(moved(lih._gauss_newton), moved(lih._spring), 1e-4)


def test_races_reach_their_targets_and_join_one_record(tmp_path, monkeypatch):
    program = Program(lambda seed, values: jnp.zeros(()), lambda n: n + 1)
    entrants = {"tuned": Entrant(None, 10, {"x": 1.0}), "free": Entrant(None, 99, {})}
    targets = {"a twentieth": 1 / 20}
    problem = Problem(targets, entrants, lambda _: program, lambda n: 1 / float(n))
    monkeypatch.setitem(science.PROBLEMS, "toy", lambda size: problem)
    flags = "--problems=toy", f"--output={tmp_path}"
    for name in entrants:
        commands.run(science, *flags, f"--optimizers={name}")
    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert "| 10: (0.1), 14: 0.071429, 28: 0.035714 |" in text
    curves = json.loads((tmp_path / "science.json").read_bytes())["runs"]["toy/free"]
    assert [[x for _, x in each[-2:]] for each in curves["curves"]] == [
        pytest.approx([1 / 18, 1 / 20], 1e-5)
    ] * 3
    assert science.time_step(science.Runner(problem, "free"))["cells"]["ms a step"] > 0
    with pytest.raises(UserError, match="tuned"):
        commands.run(science, *flags, "--optimizers=adam")


def test_seconds_are_interpolated_and_never_extrapolated():
    curve = [[1, -2.0], [4, -4.0], [9, None]]
    assert [science.seconds_to(curve, x) for x in (-1, -3, -5)] == [
        "under 1",
        "2",
        "over 9",
    ]
