"""The scientific races' method, and their hand-written peers."""

import commands
import jax.numpy as jnp
import numpy as np
import pytest
from toys import assert_close, normal

from benchmarks import science
from benchmarks.peers import gauss_newton, spring
from benchmarks.sciences.problem import Entrant, Problem, Program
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
    moved, damping = gauss_newton.step(lambda x: a @ x - b, a, x, 0.3)
    assert_close((moved, damping), (want, np.float64(0.1)), 1e-9)
    moved, damping = gauss_newton.step(lambda x: a @ x - b, -a, x, 0.3)
    assert not moved.any() and damping > 0.3


def test_a_scientific_race_brackets_its_target(tmp_path, monkeypatch):
    program = Program(lambda seed, values: 0, lambda n: n + 1)
    entrants = {"counter": Entrant(None, 10, {})}
    problem = Problem("error", 1 / 20, entrants, lambda _: program, lambda n: 1 / n)
    monkeypatch.setitem(science.PROBLEMS, "toy", (lambda size: problem, False))
    commands.run(science, "--problems=toy", f"--output={tmp_path}")
    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert "| 10: (0.1), 14: 0.071429, 28: 0.035714 |" in text
    with pytest.raises(UserError, match="counter"):
        commands.run(
            science, "--problems=toy", "--optimizers=adam", f"--output={tmp_path}"
        )
