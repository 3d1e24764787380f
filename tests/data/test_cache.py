import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fedml_filterfl.data import cache, folders
from tests.data import miniatures as mini


@pytest.fixture
def decodings(monkeypatch):
    calls, read = [], folders.read_images
    monkeypatch.setattr(folders, "read_images", lambda *a: calls.append(a) or read(*a))
    return calls


@pytest.fixture
def root(tmp_path):
    return mini.class_folders(tmp_path / "set")


def load(root, **values):
    return mini.load("image_folder", root, **values)


def test_images_are_decoded_once_and_nothing_is_written_beside_them(root, caching, decodings):
    before = set(root.rglob("*"))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: folders.list_splits(root).load(None), range(3)))
    data = load(root)
    assert mini.agrees(data)
    data.train_images.zero_()
    assert mini.agrees(load(root))
    assert len(decodings) == 1
    assert set(root.rglob("*")) == before
    assert {path.suffix for path in caching.iterdir()} <= {".safetensors", ".lock"}
    assert load(root, image_size=8).shape == (3, 8, 8)


def test_a_change_is_seen_even_with_the_old_size_and_time(root, caching):
    path = mini.save(root / "test" / "a" / "1.bmp", mini.flat(0))
    load(root)
    old = path.stat()
    time.sleep(0.02)
    mini.save(path, mini.flat(9))
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert mini.shown_labels(load(root).test_images).tolist() == [0, 9, 1, 2]
    path.rename(root / "test" / "c" / "1.bmp")
    assert load(root).test_labels.tolist() == [0, 1, 2, 2]
    (root / "test" / "c" / "1.bmp").unlink()
    assert load(root).test_labels.tolist() == [0, 1, 2]
    assert len(list(caching.glob("*.safetensors"))) == 1


def test_changed_annotations_are_seen(tmp_path, caching):
    table = mini.gtsrb(tmp_path) / "GT-final_test.csv"
    assert mini.load("gtsrb", tmp_path).test_labels.tolist() == [0, 2, 10, 42]
    table.write_text(table.read_text().replace(";42", ";0"))
    assert mini.load("gtsrb", tmp_path).test_labels.tolist() == [0, 0, 2, 10]


def test_files_too_young_for_their_times_to_tell_are_not_cached(root, decodings, monkeypatch):
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 3600)
    load(root), load(root)
    assert len(decodings) == 2


@pytest.mark.parametrize("keep", [0, 20, -1])
def test_a_damaged_entry_is_replaced(root, caching, decodings, keep):
    load(root)
    [entry] = caching.glob("*.safetensors")
    entry.write_bytes(entry.read_bytes()[:keep])
    assert mini.agrees(load(root)) and mini.agrees(load(root))
    assert len(decodings) == 2


def test_a_full_disk_leaves_no_entry_and_stops_no_run(root, caching, monkeypatch, decodings):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(cache, "save_file", fill_the_disk)
    with pytest.warns(UserWarning, match="No space left"):
        assert mini.agrees(load(root))
    assert len(decodings) == 1
    assert {path.suffix for path in caching.iterdir()} <= {".lock"}


def test_an_unusable_cache_folder_stops_no_run(root, caching, monkeypatch):
    expected = load(root)
    monkeypatch.setenv(cache.VARIABLE, str(root / "train" / "a" / "0.png" / "cache"))
    with pytest.warns(UserWarning, match=cache.VARIABLE):
        assert torch.equal(load(root).train_images, expected.train_images)


def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv(cache.VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_folder() == tmp_path / "fedml-filterfl"
