"""Workdirs that the first release left unfinished must go on resuming."""

import json
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from commands import run

from examples import autoencoder, gpt, workdir

pytestmark = pytest.mark.usefixtures("unplotted", "unlogged")
STORED = Path(__file__).parent / "workdir_format_1"


def test_a_stored_workdir_resumes_to_the_result_of_a_fresh_run(
    tmp_path, data_flag, capsys
):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    settings = json.loads((STORED / "run.json").read_text())
    names = [
        name for name in settings if name.startswith("--") and "widths" not in name
    ]
    flags = [f"{name}={settings[name]}" for name in names]
    argv = [data_flag, "--optimizer=adam", *flags, "--config.widths=1"]

    resumed = run(autoencoder, *argv, f"--workdir={tmp_path}")["adam"]

    assert settings["format"] == workdir.FORMAT
    assert "resuming from step 2 of 6" in capsys.readouterr().out
    fresh = run(autoencoder, *argv)["adam"]
    for layer, params in fresh.params.items():
        found = resumed.params[layer]["kernel"]
        np.testing.assert_allclose(found, params["kernel"], atol=1e-5)


def test_a_stored_kfac_run_goes_on_from_its_state(tmp_path, capsys):
    shutil.copytree(
        STORED.with_name("gpt_workdir_format_1"), tmp_path, dirs_exist_ok=True
    )
    settings = json.loads((tmp_path / "run.json").read_text())
    flags = [f"{name}={x}" for name, x in settings.items() if name.startswith("--")]

    before, last = run(gpt, *flags, f"--workdir={tmp_path}")["kfac"].history[1:]

    assert "resuming from step 4 of 8" in capsys.readouterr().out
    # That release went on from 4.458 to 4.422.
    assert before["validation_loss"] == pytest.approx(4.458, abs=1e-3)
    assert last["validation_loss"] == pytest.approx(4.422, abs=0.015)
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(tmp_path / "kfac/checkpoints/8/state")
    assert saved["opt_state"]["inner_opt_state"][0]["step"] == 8
