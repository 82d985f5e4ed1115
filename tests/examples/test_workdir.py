import json

import pytest
from commands import run

from examples import autoencoder, mnist, workdir
from examples.errors import UserError

pytestmark = pytest.mark.usefixtures("unplotted")


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny):
    """A workdir with one finished run, and its command line."""
    folder = tmp_path_factory.mktemp("finished")
    argv = [*tiny, "--optimizer=adam", f"--workdir={folder}"]
    run(autoencoder, *argv)
    return folder, argv


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--steps=7", "--steps: 6 there, 7 now"),
        ("--config.seed=1", "--config.seed: 0 there, 1 now"),
        ("--config.learning_rate.adam=0.5", "learning_rate.adam: 0.003 there, 0.5 now"),
    ],
)
def test_another_config_is_refused_and_nothing_is_touched(finished, change, message):
    folder, argv = finished
    before = snapshot(folder)
    with pytest.raises(UserError, match=message):
        run(autoencoder, *argv, change)
    assert snapshot(folder) == before


def test_other_data_is_refused(finished):
    argv = [flag for flag in finished[1] if not flag.startswith("--data_dir")]
    with pytest.raises(UserError, match="SHA-256"):
        run(autoencoder, *argv)


def test_another_example_is_refused(finished):
    with pytest.raises(UserError, match="autoencoder there, mnist now"):
        run(mnist, f"--workdir={finished[0]}")


def test_a_finished_run_is_reported_again_and_not_retrained(finished, metrics, capsys):
    folder, argv = finished
    rows, checkpoint = metrics(folder / "adam"), snapshot(folder / "adam/checkpoints")
    (folder / "adam/metrics.jsonl").unlink()
    assert run(autoencoder, *argv)["adam"].history == rows == metrics(folder / "adam")
    assert snapshot(folder / "adam/checkpoints") == checkpoint
    assert "resuming from step 6 of 6" in capsys.readouterr().out


def test_a_workdir_takes_one_run_at_a_time(tmp_path):
    settings = {"example": "mnist"}
    with workdir.claim(tmp_path, settings):
        second = workdir.claim(tmp_path, settings)
        with pytest.raises(UserError, match="Another run is using"):
            second.__enter__()
    with workdir.claim(tmp_path, settings):
        assert json.loads((tmp_path / "run.json").read_text())["format"] == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format": 99}', "format 99"),
        ("run.json", "[1, 2", "does not describe a run"),
        ("comparison.png", "mine", "comparison.png would be overwritten"),
    ],
)
def test_files_that_are_not_ours_are_left_alone(tmp_path, tiny, name, content, message):
    (tmp_path / name).write_text(content)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=message):
        run(autoencoder, *tiny, f"--workdir={tmp_path}")
    assert snapshot(tmp_path) == before


def test_a_file_is_not_a_workdir(tmp_path, tiny):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot use .*file as a folder"):
        run(autoencoder, *tiny, f"--workdir={tmp_path / 'file'}")
