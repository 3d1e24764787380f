"""Tiny data sets in the real file formats. Every image is a flat colour that tells its label."""

import gzip
import json
import pickle
import struct

import numpy as np
from PIL import Image

from fedml_filterfl.data.cifar import NAMES
from fedml_filterfl.data.loading import load_data
from fedml_filterfl.data.mnist import FILES
from fedml_filterfl.settings import Settings

WNIDS = ["n03", "n01", "n02"]


def load(dataset, root, **values):
    return load_data(Settings(dataset=dataset, data_cache_dir=root, **values))[0]


def colour(label):
    return (20 + 2 * label, 240 - 2 * label, 90)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def flat(label, size=(32, 32)):
    return Image.new("RGB", size, colour(label))


def shown_labels(images):
    """Read each image's label back from its red channel."""
    return ((images[:, 0].float().mean((1, 2)) - 20) / 2).round().long()


def agrees(data):
    pairs = (data.train_images, data.train_labels), (data.test_images, data.test_labels)
    return all(shown_labels(images).tolist() == labels.tolist() for images, labels in pairs)


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def mnist(root, zipped=True):
    root.mkdir(parents=True, exist_ok=True)
    arrays = []
    for count in (30, 10):
        labels = (np.arange(count) % 10).astype(np.uint8)
        arrays += [np.ones((count, 28, 28), np.uint8) * (20 + 2 * labels)[:, None, None], labels]
    for name, array in zip(FILES, arrays, strict=True):
        content = gzip.compress(idx(array)) if zipped else idx(array)
        (root / (f"{name}.gz" if zipped else name)).write_bytes(content)
    return root


def python2_batch(rows, labels, key):
    """The opcodes that Python 2 wrote for the official files: strings are bytes."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    def number(value):
        return b"J" + struct.pack("<i", value)

    dtype = b"cnumpy\ndtype\n%bK\0K\1\x87R(K\3%bNNN%b%bK\0tb" % (
        text(b"u1"),
        text(b"|"),
        number(-1),
        number(-1),
    )
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85%b\x87R" % text(b"b")
    state = b"(K\1%b%b\x86%b\x89%btb" % (*map(number, rows.shape), dtype, text(rows.tobytes()))
    listed = b"](" + b"".join(map(number, labels)) + b"e"
    return b"\x80\2}(" + text(b"data") + array + state + text(key.encode()) + listed + b"u."


def planar(labels):
    return np.array([colour(label) for label in labels], np.uint8).repeat(1024, axis=1)


def cifar10(root, per_batch=6):
    folder = root / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    for start, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        labels = [(start * per_batch + row) % 10 for row in range(per_batch)]
        (folder / name).write_bytes(python2_batch(planar(labels), labels, "labels"))
    return root


def cifar100(root, labels=(0, 7, 99) * 8):
    folder = root / "cifar-100-python"
    folder.mkdir(parents=True)
    batch = {"data": planar(labels), "fine_labels": [*labels], "coarse_labels": [1] * len(labels)}
    for name in ("train", "test"):
        (folder / name).write_bytes(pickle.dumps(batch, 2))
    return root


def class_folders(root, names=("a", "b", "c"), each=4, size=(32, 32)):
    for split, count in (("train", each), ("test", 1)):
        for label, name in enumerate(names):
            for number in range(count):
                save(root / split / name / f"{number}.png", flat(label, size))
    return root


def cifar10_folders(root, each=2):
    return class_folders(root, NAMES, each)


def gtsrb(root):
    header = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId"
    rows = [header]
    for number, label in enumerate((42, 0, 10, 2)):
        folder = root / "GTSRB" / "Final_Training" / "Images" / f"{label:05}"
        for frame in range(3):
            save(folder / f"00000_{frame:05}.ppm", flat(label, (20 + 9 * frame, 45)))
        (folder / f"GT-{label:05}.csv").write_text(header)
        save(root / "GTSRB" / "Final_Test" / "Images" / f"{number:05}.ppm", flat(label, (53, 54)))
        rows.append(f"{number:05}.ppm;53;54;6;5;48;49;{label}")
    (root / "GT-final_test.csv").write_text("\n".join(rows) + "\n")
    return root


def tiny_imagenet(root):
    folder, rows = root / "tiny-imagenet-200", []
    for number, wnid in enumerate(WNIDS):
        label = 10 * sorted(WNIDS).index(wnid)  # far apart, as JPEG shifts colours a little
        grey = Image.new("L", (64, 64), colour(label)[0])
        for row, image in enumerate([grey, flat(label, (64, 64)), flat(label, (64, 64))]):
            save(folder / "train" / wnid / "images" / f"{wnid}_{row}.JPEG", image, quality=100)
        (folder / "train" / wnid / f"{wnid}_boxes.txt").write_text("boxes")
        for split in ("val", "test"):
            save(folder / split / "images" / f"{split}_{number}.JPEG", image, quality=100)
        rows.append(f"val_{number}.JPEG\t{wnid}\t0\t32\t44\t62\n")
    (folder / "val" / "val_annotations.txt").write_text("".join(rows))
    (folder / "wnids.txt").write_text("\n".join(WNIDS) + "\n")
    return root


def leaf_mnist(root, value=lambda label: (20 + 2 * label) / 255):
    users = {"f_2": [4, 9, 9], "f_0": [0, 1], "f_1": [2, 3, 5, 6]}
    for split in ("train", "test"):
        data = {u: {"x": [[value(y)] * 784 for y in ys], "y": ys} for u, ys in users.items()}
        (root / "MNIST" / split).mkdir(parents=True)
        document = {"users": list(users), "user_data": data}
        (root / "MNIST" / split / "all_data.json").write_text(json.dumps(document))
    return root


def hdf5(root, stem, key, image):
    import h5py

    root.mkdir(exist_ok=True)
    for split in ("train", "test"):
        with h5py.File(root / f"{stem}_{split}.h5", "w") as file:
            for user, labels in {"2": [4, 9, 9], "0": [0, 1], "1": [2, 3, 5, 6]}.items():
                file[f"examples/{user}/{key}"] = np.stack([image(label) for label in labels])
                file[f"examples/{user}/label"] = np.array(labels)[:, None]
    return root


def femnist(root):
    return hdf5(root, "fed_emnist", "pixels", lambda y: np.full((28, 28), colour(y)[0] / 255, "f"))


def fed_cifar100(root):
    return hdf5(root, "fed_cifar100", "image", lambda label: np.asarray(flat(label)))
