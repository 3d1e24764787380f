import gzip

import numpy as np
import pytest
import torch

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.data import mnist
from tests.data import miniatures as mini

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def test_idx_is_big_endian_and_row_by_row(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(bytes([0, 0, 8, 3, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 3, 1, 2, 3, 4, 5, 6]))
    assert mnist.read_idx(path, 3).tolist() == [[[1, 2, 3], [4, 5, 6]]]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("dataset", "inside"),
    [("mnist", ""), ("mnist", "MNIST/raw"), ("fashion_mnist", "FashionMNIST/raw")],
)
def test_a_plain_folder_or_torchvision_root_is_read_and_left_alone(
    tmp_path, dataset, inside, zipped, lookups
):
    root = tmp_path / "données 1"
    mini.mnist(root / inside, zipped).chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}
    data = mini.load(dataset, root)
    assert (data.shape, data.classes, data.augment) == ((1, 28, 28), 10, None)
    assert mini.agrees(data)
    assert "30 training and 10 test images" in data.cautions[0]
    assert before == {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}
    assert not lookups


def test_a_file_that_a_browser_unpacked_under_its_old_name(tmp_path):
    path = mini.mnist(tmp_path) / f"{IMAGES}.gz"
    path.write_bytes(gzip.decompress(path.read_bytes()))
    assert mini.agrees(mini.load("mnist", tmp_path))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: b"",
        lambda raw: raw[:10],
        lambda raw: raw[:-5],
        lambda raw: raw + b"more",
        lambda raw: raw[:2] + b"\x0d" + raw[3:],
        lambda raw: b"<html>404 Not Found</html>",
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, zipped):
    [path] = mini.mnist(tmp_path, zipped).glob(f"{IMAGES}*")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        mini.load("mnist", tmp_path)


@pytest.mark.parametrize("labels", [np.zeros(29), np.full(30, 200)])
def test_labels_that_do_not_fit_the_images_are_named(tmp_path, labels):
    (mini.mnist(tmp_path, False) / LABELS).write_bytes(mini.idx(labels.astype(np.uint8)))
    with pytest.raises(InputError, match=f"{LABELS} is damaged"):
        mini.load("mnist", tmp_path)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(mnist, "MAX_FILE_BYTES", 1000)
    with pytest.raises(InputError, match="limit of 1,000 bytes"):
        mini.load("mnist", mini.mnist(tmp_path))


def test_real_mnist_is_not_taken_for_fashion_mnist(real_data):
    data = mini.load("mnist", real_data / "mnist")
    assert data.test_labels.bincount()[:2].tolist() == [980, 1135]
    assert data.train_images.float().mean() / 255 == pytest.approx(data.mean[0], abs=1e-3)
    assert not data.cautions
    with pytest.raises(InputError, match="are MNIST, not FashionMNIST"):
        mini.load("fashion_mnist", real_data / "mnist")


def test_pairs_read_as_two_digit_numbers_whatever_the_seed(tmp_path):
    data = mini.load("mnist_pairs", mini.mnist(tmp_path))
    assert data.shape == (1, 28, 56)
    for images, labels in [
        (data.train_images, data.train_labels),
        (data.test_images, data.test_labels),
    ]:
        left, right = map(mini.shown_labels, images.chunk(2, dim=3))
        assert torch.equal(labels, 10 * left + right)
        assert sorted(left.tolist()) == sorted(right.tolist()) != right.tolist() != left.tolist()
    other = mini.load("mnist_pairs", tmp_path, random_seed=5)
    assert torch.equal(data.train_labels, other.train_labels)


def test_real_pairs_have_100_classes_in_both_splits(real_data):
    data = mini.load("mnist_pairs", real_data / "mnist")
    assert len(data.train_labels.unique()) == len(data.test_labels.unique()) == data.classes == 100


def test_digits_need_no_files(tmp_path, lookups):
    data = mini.load("digits", tmp_path / "nowhere")
    assert (data.shape, len(data.train_labels), len(data.test_labels)) == ((1, 28, 28), 1437, 360)
    assert len(data.test_labels.unique()) == 10
    assert not lookups
