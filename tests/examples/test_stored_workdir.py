"""A workdir of format 1, stopped at step 2 of 6, must go on resuming.

If a change makes that impossible, raise `_workdir.FORMAT` and store a new one.
"""

import json
import shutil
from pathlib import Path

import numpy as np

from examples import _workdir, autoencoder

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
    argv = ["autoencoder", data_flag, "--optimizer=adam", *flags, "--config.widths=1"]

    resumed = autoencoder.main([*argv, f"--workdir={tmp_path}"])["adam"]

    assert settings["format"] == _workdir.FORMAT
    assert "resuming from step 2 of 6" in capsys.readouterr().out
    fresh = autoencoder.main(argv)["adam"]
    for layer, params in fresh.params.items():
        found = resumed.params[layer]["kernel"]
        np.testing.assert_allclose(found, params["kernel"], atol=1e-5)
