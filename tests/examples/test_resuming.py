"""Runs that are killed, moved to other devices or spread over hosts end alike."""

import shutil
import socket
import time

import jax
import numpy as np
import pytest
from commands import run

from examples import autoencoder, devices, workdir
from examples.errors import UserError

pytestmark = pytest.mark.usefixtures("unplotted")


def assert_close(found, expected, tolerance):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=tolerance),
        found,
        expected,
    )


def scores(rows):
    return [(row["step"], row["loss"], row["test_error"]) for row in rows]


@pytest.fixture(scope="module")
def unbroken(tiny):
    return run(autoencoder, *tiny)["kfac"]


def test_a_run_killed_while_saving_resumes_to_the_same_bits(
    tmp_path, tiny, unbroken, launch, metrics, events, capsys
):
    argv, folder = [*tiny, f"--workdir={tmp_path}"], tmp_path / "kfac"
    process = launch("autoencoder", *argv)
    while not list(folder.glob("checkpoints/[46]*")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    process.kill()
    process.wait()

    resumed = run(autoencoder, *argv)["kfac"]

    assert "resuming from step" in capsys.readouterr().out
    assert_close(resumed.params, unbroken.params, 0)
    assert scores(metrics(folder)) == scores(unbroken.history)
    assert [event.step for event in events(folder).Scalars("loss")] == [1, 2, 4, 6]


@pytest.mark.usefixtures("unlogged")
def test_a_run_moves_from_four_devices_to_one_and_back(
    tmp_path, tiny, unbroken, monkeypatch, capsys
):
    save = workdir.Checkpoints.save

    def run_on(count, until=None):
        def save_and_stop(self, state, history):
            assert len(state.batches.sharding.device_set) == count
            save(self, state, history)
            if history[-1]["step"] == until:
                raise KeyboardInterrupt

        monkeypatch.setattr(devices, "choose", lambda _: jax.devices()[:count])
        monkeypatch.setattr(workdir.Checkpoints, "save", save_and_stop)
        return run(autoencoder, *tiny, f"--workdir={tmp_path}")["kfac"]

    for count, until in [(4, 2), (1, 4)]:
        with pytest.raises(KeyboardInterrupt):
            run_on(count, until)
    moved = run_on(4)

    shown = capsys.readouterr().out
    assert "resuming from step 2" in shown and "resuming from step 4" in shown
    assert_close(moved.params, unbroken.params, 1e-4)


def test_two_hosts_train_as_one_device_does(tmp_path, tiny, unbroken, launch, capsys):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    argv = [*tiny, f"--workdir={tmp_path}"]
    hosts = [
        launch(
            "autoencoder",
            *argv,
            "--all_devices",
            JAX_COORDINATOR_ADDRESS=address,
            JAX_COORDINATOR_BIND_ADDRESS=address,
            JAX_NUM_PROCESSES="2",
            JAX_PROCESS_ID=str(index),
            JAX_NUM_CPU_DEVICES="2",
            OPENBLAS_NUM_THREADS="1",  # Idle ones spin, and starve the other host.
        )
        for index in range(2)
    ]
    outputs = [host.communicate(timeout=600) for host in hosts]

    assert [host.returncode for host in hosts] == [0, 0], outputs
    assert "on 4 x cpu" in outputs[0][0]
    assert ["Result:" in shown for shown, _ in outputs] == [True, False]
    restored = run(autoencoder, *argv)["kfac"]
    assert "resuming from step 6" in capsys.readouterr().out
    assert_close(restored.params, unbroken.params, 1e-4)


def test_a_half_described_cluster_is_explained(tiny, monkeypatch):
    monkeypatch.delenv("JAX_COORDINATOR_ADDRESS", raising=False)
    monkeypatch.setenv("JAX_NUM_PROCESSES", "2")
    with pytest.raises(UserError, match="set JAX_COORDINATOR_ADDRESS"):
        run(autoencoder, *tiny, "--all_devices")


def test_a_half_deleted_checkpoint_is_ignored_and_a_damaged_one_is_named(tmp_path):
    state = {"w": jax.numpy.arange(3.0)}
    checkpoints = workdir.Checkpoints(tmp_path)
    checkpoints.save(state, [{"step": 10}])
    checkpoints.close()
    (tmp_path / "9" / "state").mkdir(parents=True)

    def restore():
        return workdir.Checkpoints(tmp_path).restore(state, state["w"].sharding)

    restored, history = restore()
    assert restored["w"].tolist() == [0, 1, 2] and history == [{"step": 10}]
    shutil.rmtree(tmp_path / "10" / "state")
    with pytest.raises(UserError, match=r"Cannot restore .*10: it is damaged"):
        restore()
