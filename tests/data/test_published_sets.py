import os
import pickle
import shutil
import tarfile
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.data import archives, cache, tiny_imagenet
from fedml_filterfl.data.augment import Crop
from fedml_filterfl.data.batches import read_batch
from fedml_filterfl.settings.config import load_config
from tests.data import miniatures as mini


def pack(folder, archive, *members):
    archive.parent.mkdir(exist_ok=True)
    if archive.suffix != ".zip":
        with tarfile.open(archive, "w:gz") as tar:
            tar.add(folder / members[0], members[0])
        return archive
    with zipfile.ZipFile(archive, "w") as zipped:
        for path in (p for m in members for p in [folder / m, *(folder / m).rglob("*")]):
            zipped.write(path, path.relative_to(folder))
    return archive


@pytest.mark.parametrize("inside", ["", "cifar-10-batches-py"])
def test_cifar10_batches_are_planar(tmp_path, inside):
    data = mini.load("cifar10", mini.cifar10(tmp_path) / inside)
    assert (data.shape, len(data.train_labels), data.names[3]) == ((3, 32, 32), 30, "cat")
    assert data.train_images[3, :, 5, 7].tolist() == list(mini.colour(3))
    assert mini.agrees(data)


def test_the_miniature_batch_is_what_pickle_and_numpy_would_read():
    rows = mini.planar([1, 2])
    batch = pickle.loads(mini.python2_batch(rows, [1, 2], "labels"), encoding="latin1")
    assert (batch["data"] == rows).all() and batch["labels"] == [1, 2]


def test_cifar100_has_the_fine_labels(tmp_path):
    data = mini.load("cifar100", mini.cifar100(tmp_path))
    assert data.classes == 100
    assert mini.agrees(data)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("order", "CF")
def test_batches_saved_again_by_python_3(tmp_path, protocol, order):
    rows = np.random.default_rng(0).integers(0, 256, (2, 3072), np.uint8).copy(order)
    batch = {b"data": rows, b"labels": np.array([3, 1]), b"filenames": [b"a", b""]}
    (tmp_path / "batch").write_bytes(pickle.dumps(batch, protocol))
    images, labels = read_batch(tmp_path / "batch", "labels", 10)
    assert (images.flatten(1).numpy() == rows).all() and labels.tolist() == [3, 1]


def test_a_batch_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = mini.cifar10(tmp_path) / "cifar-10-batches-py" / "test_batch"
    path.write_bytes(pickle.dumps({"data": Payload()}))
    with pytest.raises(InputError, match=r"test_batch .* asks to run \w+.mkdir"):
        mini.load("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        mini.python2_batch(mini.planar([1]), [1], "labels")[:900],
        mini.python2_batch(mini.planar([1]), [1, 2], "labels"),
        mini.python2_batch(mini.planar([1]), [10], "labels"),
        mini.python2_batch(mini.planar([1]), [1], "fine_labels"),
        pickle.dumps([1]),
    ],
    ids=range(6),
)
def test_a_damaged_batch_is_named(tmp_path, content):
    (mini.cifar10(tmp_path) / "cifar-10-batches-py" / "data_batch_3").write_bytes(content)
    with pytest.raises(InputError, match="data_batch_3 is damaged"):
        mini.load("cifar10", tmp_path)


def test_a_missing_batch_is_named(tmp_path):
    (mini.cifar10(tmp_path) / "cifar-10-batches-py" / "data_batch_3").unlink()
    with pytest.raises(InputError, match="lacks data_batch_3"):
        mini.load("cifar10", tmp_path)


@pytest.mark.parametrize("inside", ["", "cifar10-jpeg"])
def test_cifar10_as_class_folders_says_so(tmp_path, inside):
    mini.cifar10_folders(tmp_path / inside)
    data = mini.load("cifar10", tmp_path)
    assert mini.agrees(data)
    assert "read from image files" in data.cautions[0]


def test_other_images_are_not_taken_for_cifar(tmp_path):
    with pytest.raises(InputError, match="not those of CIFAR-10;"):
        mini.load("cifar10", mini.class_folders(tmp_path / "letters", "abcdefghij", 1))
    with pytest.raises(InputError, match="not 32×32"):
        mini.load("cifar10", mini.class_folders(tmp_path / "digits", "0123456789", 1, (28, 28)))
    with pytest.raises(InputError, match="not those of CIFAR-100;"):
        mini.load("cifar100", mini.cifar10_folders(tmp_path / "ten", 1))


@pytest.mark.parametrize(("made_in", "given"), [("", ""), ("gtsrb", ""), ("", "GTSRB")])
def test_gtsrb_labels_are_the_folders_numbers(tmp_path, made_in, given):
    mini.gtsrb(tmp_path / made_in)
    data = mini.load("gtsrb", tmp_path / given)
    assert (data.shape, data.classes, data.augment) == ((3, 32, 32), 43, Crop(flip=False))
    assert mini.agrees(data)
    assert "39,209" in data.cautions[0]


def test_gtsrb_labels_saved_by_a_spreadsheet(tmp_path):
    table = mini.gtsrb(tmp_path) / "GT-final_test.csv"
    table.write_text(table.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert mini.agrees(mini.load("gtsrb", tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(";ClassId", ""), "needs the columns"),
        (lambda text: text.replace(";42", ";43"), "class '43'"),
        (lambda text: text[:-12], "class ''"),
        (lambda text: "\n".join(text.splitlines()[:-1]), "no class for .*00003.ppm"),
        (lambda text: text.replace("00003", "00009"), "lists 00009.ppm"),
    ],
)
def test_damaged_gtsrb_labels_are_named(tmp_path, change, message):
    table = mini.gtsrb(tmp_path) / "GT-final_test.csv"
    table.write_text(change(table.read_text()))
    with pytest.raises(InputError, match=f"GT-final_test.csv .*{message}"):
        mini.load("gtsrb", tmp_path)


def test_gtsrbs_table_is_found_beside_the_test_images_and_named_when_missing(tmp_path):
    folder = mini.gtsrb(tmp_path)
    table = (folder / "GT-final_test.csv").move_into(folder / "GTSRB" / "Final_Test")
    assert mini.agrees(mini.load("gtsrb", tmp_path))
    table.unlink()
    with pytest.raises(InputError, match=r"lacks GT-final_test.csv\. "):
        mini.load("gtsrb", tmp_path)


def test_torchvisions_smaller_gtsrb_is_not_used(tmp_path):
    folder = mini.gtsrb(tmp_path) / "GTSRB"
    (folder / "Final_Training" / "Images").rename(folder / "Training")
    with pytest.raises(InputError, match="Training/ is a smaller set"):
        mini.load("gtsrb", tmp_path)


@pytest.mark.parametrize("rearranged", [False, True])
def test_tiny_imagenet_tests_on_val_with_sorted_ids(tmp_path, rearranged):
    val = mini.tiny_imagenet(tmp_path) / "tiny-imagenet-200" / "val"
    if rearranged:
        for number, wnid in enumerate(mini.WNIDS):
            (val / wnid).mkdir()
            shutil.move(val / "images" / f"val_{number}.JPEG", val / wnid)
        (val / "val_annotations.txt").unlink()
    data = mini.load("tiny_imagenet", tmp_path)
    assert (data.shape, len(data.train_labels), len(data.test_labels)) == ((3, 64, 64), 9, 3)
    assert (mini.shown_labels(data.train_images) - 10 * data.train_labels).abs().max() <= 1
    assert (mini.shown_labels(data.test_images) - 10 * data.test_labels).abs().max() <= 1
    assert mini.load("tiny_imagenet", val.parent, image_size=32).shape == (3, 32, 32)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "val/val_annotations.txt").unlink(), "cannot read .*val_annotations"),
        (lambda f: (f / "val/val_annotations.txt").write_text("val_0.JP"), "on each line"),
        (lambda f: shutil.rmtree(f / "train" / "n02"), "'n02' .* no training images"),
        (lambda f: shutil.rmtree(f / "val"), "lacks val/"),
    ],
)
def test_an_incomplete_tiny_imagenet_is_refused(tmp_path, spoil, message):
    spoil(mini.tiny_imagenet(tmp_path) / "tiny-imagenet-200")
    with pytest.raises(InputError, match=message):
        mini.load("tiny_imagenet", tmp_path)


def test_archives_are_read_once_and_not_unpacked_beside_themselves(
    tmp_path, caching, monkeypatch, lookups
):
    made, root = mini.gtsrb(mini.cifar10(tmp_path / "made")), tmp_path / "root"
    pack(made, root / "cifar-10-python.tar.gz", "cifar-10-batches-py")
    pack(made, root / "GTSRB_Final_Training_Images.zip", "GTSRB/Final_Training")
    pack(made, root / "GTSRB_Final_Test_Images.zip", "GTSRB/Final_Test")
    pack(made, root / "GTSRB_Final_Test_GT.zip", "GT-final_test.csv")
    for _ in range(2):
        assert mini.agrees(mini.load("cifar10", root)) and mini.agrees(mini.load("gtsrb", root))
        monkeypatch.setattr(archives, "_unpack", pytest.fail)
    assert len(list(root.iterdir())) == 4
    assert not lookups


@pytest.mark.parametrize("damage", [lambda b: b[:200], lambda b: b[:-6] + b"oops" + b[-2:]])
@pytest.mark.parametrize(
    ("dataset", "archive", "folder"),
    [
        ("cifar10", "cifar-10-python.tar.gz", "cifar-10-batches-py"),
        ("tiny_imagenet", "tiny-imagenet-200.zip", "tiny-imagenet-200"),
    ],
)
def test_a_damaged_archive_is_named(tmp_path, dataset, archive, folder, damage):
    path = pack(getattr(mini, dataset)(tmp_path / "made"), tmp_path / "root" / archive, folder)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"cannot unpack .*{archive}"):
        mini.load(dataset, path.parent)


def test_an_archive_stays_in_its_folder_and_under_the_limit(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("text")
    with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "file", f"..{'/..' * 9}{tmp_path}/escaped")
    with pytest.raises(InputError, match="outside the destination"):
        mini.load("cifar10", tmp_path)
    assert not (tmp_path / "escaped").exists()
    monkeypatch.setattr(archives, "MAX_BYTES", 3)
    with pytest.raises(InputError, match="more than the limit"):
        mini.load("cifar10", tmp_path)


@pytest.fixture
def published(tmp_path, server, monkeypatch):
    name = "tiny-imagenet-200.zip"
    pack(mini.tiny_imagenet(tmp_path / "made"), server.folder / name, "tiny-imagenet-200")
    source = replace(tiny_imagenet.SOURCE, address=server.address, files={name: server.md5(name)})
    monkeypatch.setattr(tiny_imagenet, "SOURCE", source)
    return server.folder / name


@pytest.mark.parametrize("writable", [True, False])
def test_a_download_is_silent_and_happens_once(
    tmp_path, published, server, capfd, monkeypatch, writable
):
    root = tmp_path / "root"
    monkeypatch.setattr(os, "access", lambda *_: writable)
    for _ in range(2):
        assert mini.load("tiny_imagenet", root).classes == 3
    assert server.requests == [f"/{published.name}"]
    assert (
        (root if writable else cache.cache_folder() / "Tiny-ImageNet") / published.name
    ).exists()
    assert root.exists() == writable
    assert capfd.readouterr() == ("", "")


def test_a_download_with_the_wrong_checksum_is_not_kept(tmp_path, published):
    published.write_bytes(b"<html>Please log in</html>")
    with pytest.raises(InputError, match="checksum is wrong"):
        mini.load("tiny_imagenet", tmp_path / "root")
    assert not list(tmp_path.glob("root/*"))


@pytest.mark.parametrize(
    ("dataset", "file"),
    [
        ("mnist", "t10k-labels-idx1-ubyte.gz"),
        ("fashion_mnist", "train-images-idx3-ubyte.gz"),
        ("cifar10", "cifar-10-python.tar.gz"),
        ("cifar100", "cifar-100-python.tar.gz"),
        ("gtsrb", "GTSRB_Final_Test_GT.zip"),
        ("tiny_imagenet", "tiny-imagenet-200.zip"),
    ],
)
def test_offline_each_preset_says_what_to_put_where(tmp_path, dataset, file, capfd):
    settings = load_config(dataset).settings
    with pytest.raises(InputError, match=f"not in {tmp_path / 'data'}.*Put in that folder.*{file}"):
        mini.load(settings.dataset, settings.data_cache_dir)
    assert capfd.readouterr() == ("", "")
    assert not (tmp_path / "data").exists()
