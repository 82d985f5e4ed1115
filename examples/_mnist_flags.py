"""`--data_dir` and `--download`, for the examples that train on MNIST."""

from pathlib import Path

from absl import flags

from examples import _devices, _mnist_data, _mnist_download

CACHE = "~/.cache/kfac_lite/mnist"


def define() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_string(
        "data_dir",
        None,
        "Folder with the IDX files of MNIST or Fashion-MNIST, gzipped or not. "
        "Without it, a bundled subset of MNIST is used.",
        flag_values=values,
    )
    flags.DEFINE_bool(
        "download",
        False,
        f"Fetch all of MNIST into --data_dir, or else into {CACHE}.",
        flag_values=values,
    )
    return values


def load(values: flags.FlagValues) -> _mnist_data.Mnist:
    """Reads the data that the flags ask for, and says which it is."""
    folder = values.data_dir
    if values.download:
        folder = folder or CACHE
        _mnist_download.download(Path(folder).expanduser())
    data = _mnist_data.load(folder)
    source = "the bundled subset of MNIST (--download gets all of it)"
    _devices.say(
        f"Data: {len(data.train_images):,} training and {len(data.test_images):,} "
        f"test images from {source if folder is None else folder}"
    )
    return data
