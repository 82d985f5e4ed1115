import gzip

import numpy as np
import pytest

from examples import mnist_data
from examples.errors import UserError

FILES = list(mnist_data.MD5)
IMAGES, LABELS = FILES[:2]


@pytest.fixture
def folder(tmp_path, few_digits, idx):
    for name, array in few_digits.items():
        (tmp_path / name).write_bytes(idx(array))
    return tmp_path


def test_bundled_subset_is_small_balanced_and_keeps_its_splits_apart():
    (train, train_labels), (test, test_labels) = mnist_data.load(None).values()
    assert train.shape == (10_000, 28, 28)
    assert test.shape == (2_000, 28, 28)
    assert train.dtype == test.dtype == np.uint8
    assert (train_labels[0], test_labels[0]) == (5, 7)  # As in all of MNIST.
    assert np.bincount(train_labels).min() > 900
    seen = {image.tobytes() for image in train}
    assert not any(image.tobytes() in seen for image in test)
    assert sum(file.stat().st_size for file in mnist_data.BUNDLED.iterdir()) < 2.1e6


def test_plain_and_gzipped_files_can_be_mixed(folder, few_digits):
    plain = folder / IMAGES
    (folder / f"{IMAGES}.gz").write_bytes(gzip.compress(plain.read_bytes()))
    plain.unlink()
    (folder / LABELS).rename(folder / "train-labels.idx1-ubyte")
    train, test = mnist_data.load(folder).values()
    for found, expected in zip(train + test, few_digits.values()):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", FILES)
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(UserError, match=f"{name} is missing.*--download"):
        mnist_data.load(str(folder))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "truncated"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: content + b"\0", "too long"),
        (lambda content: gzip.compress(content)[:-20], "truncated or damaged"),
        (lambda content: b"<html>404 Not Found</html>", "not an IDX file of images"),
    ],
)
def test_a_damaged_file_is_named(folder, damage, message):
    (folder / IMAGES).write_bytes(damage((folder / IMAGES).read_bytes()))
    with pytest.raises(UserError, match=f"{IMAGES} is {message}"):
        mnist_data.load(str(folder))


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        (LABELS, np.zeros(399), f"{IMAGES} holds 400 images but .*{LABELS} holds 399"),
        (LABELS, np.full(400, 26), f"{LABELS} holds the label 26"),
        (LABELS, np.zeros((400, 28, 28)), f"{LABELS} is not an IDX file of labels"),
        (IMAGES, np.zeros((400, 32, 32)), f"{IMAGES} holds 32x32"),
        (IMAGES, np.zeros((0, 28, 28)), f"{IMAGES} holds no examples"),
    ],
)
def test_a_mismatched_file_is_named(folder, idx, name, array, message):
    (folder / name).write_bytes(idx(array))
    with pytest.raises(UserError, match=message):
        mnist_data.load(str(folder))
