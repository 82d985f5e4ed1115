import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import run

from examples import molecules, pinn, vmc


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", pinn.EQUATIONS)
def test_each_equations_solution_has_no_residual(name):
    equation = pinn.EQUATIONS[name]
    points = np.random.default_rng(0).random((5, 2))
    points[0] = 0.9, 0.502  # This one lies in Burgers' shock.

    def worst(u):
        return abs(jax.jit(jax.vmap(lambda x: equation.residual(u, x)))(points)).max()

    assert worst(equation.solution) < 1e-8
    assert worst(lambda x: equation.solution(x) + x[1] ** 2) > 0.1


def test_ours_solve_poissons_equation_far_better_than_adam(tmp_path):
    sizes = ["--config.widths=(12,)", "--config.interior_points=64", "--steps=200"]
    names = "gauss_newton", "kfac", "adam", "lbfgs"
    found = run(pinn, f"--optimizer={','.join(names)}", f"--workdir={tmp_path}", *sizes)
    exact, kfac, adam, _ = (found[name].history[-1]["relative_error"] for name in names)
    assert max(exact, kfac) < min(0.02, adam / 10)
    first, *_, last = found["lbfgs"].history
    assert last["loss"] < first["loss"] / 10
    assert (tmp_path / "pinn.png").read_bytes().startswith(b"\x89PNG")


def test_the_local_energy_of_helium_with_two_hydrogen_like_orbitals():
    """Each electron alone has an energy of -2, which leaves their repulsion."""
    x = jax.random.normal(jax.random.key(0), (2, 3))

    def log_psi(x):
        return -2 * jnp.linalg.norm(x, axis=-1).sum()

    found = jax.jit(molecules.local_energy, static_argnums=(0, 1))(
        molecules.SYSTEMS["He"], log_psi, x
    )
    assert found == pytest.approx(-4 + 1 / np.linalg.norm(x[0] - x[1]), abs=1e-4)


@pytest.mark.parametrize("name", ["Li", "Be", "LiH"])
def test_swapping_two_electrons_of_one_spin_changes_the_sign(name):
    system = molecules.SYSTEMS[name]
    model = molecules.Wavefunction(system, 8, 1, 2)
    x = molecules.first_walkers(system, jax.random.key(0), 3)
    psi = jax.jit(lambda x: model.init_with_output(jax.random.key(1), x)[0])
    swapped = x.at[:, :2].set(x[:, 1::-1])
    assert abs(psi(x)).min() > 0
    np.testing.assert_allclose(psi(swapped), -psi(x), rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "flags"), [("gauss_newton", []), ("kfac", ["--all_devices"])]
)
def test_ours_find_the_ground_state_of_helium(name, flags, capsys):
    sizes = [
        "width=8",
        "layers=1",
        "determinants=1",
        "batch_size=64",
        "measurements=20",
    ]
    flags = [*flags, "--steps=150", *(f"--config.{x}" for x in sizes)]
    found = run(vmc, f"--optimizer={name}", "--config.learning_rate.kfac=0.05", *flags)
    _, first, *_, last = found[name].history  # The first row is of one step.
    assert abs(last["energy_error"]) < 0.05
    assert last["variance"] < first["variance"] / 3
    assert "the exact energy is -2.903724" in capsys.readouterr().out
