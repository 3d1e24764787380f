import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.data.augment import Crop
from fedml_filterfl.data.base import ImageData, Share
from tests.data import miniatures as mini


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def find_window(original, result, padding):
    """The slow way: try every shift, plain and mirrored."""
    padded, (height, width) = F.pad(original, (padding,) * 4), original.shape[1:]
    for top in range(2 * padding + 1):
        for left in range(2 * padding + 1):
            window = padded[:, top : top + height, left : left + width]
            for mirrored in (False, True):
                if torch.equal(window.flip(2) if mirrored else window, result):
                    return top, left, mirrored
    return None


@given(st.integers(1, 3), st.integers(5, 9), st.integers(5, 9), st.booleans(), st.integers(0, 99))
def test_each_image_is_a_window_of_itself_on_black(channels, height, width, flip, seed):
    images = 0.1 + torch.rand(3, channels, height, width, generator=seeded(seed))
    before = images.clone()
    results = Crop(flip)(images, seeded(seed))
    assert all(find_window(a, b, 4) for a, b in zip(images, results, strict=True))
    assert torch.equal(images, before)
    assert torch.equal(results, Crop(flip)(images, seeded(seed)))


@pytest.mark.parametrize("flip", [False, True])
def test_a_batch_draws_every_shift_and_mirrors_only_if_asked(flip):
    image = 0.1 + torch.rand(1, 5, 5, generator=seeded())
    results = Crop(flip, padding=1)(image.expand(300, -1, -1, -1), seeded())
    assert len({find_window(image, result, 1) for result in results}) == (18 if flip else 9)


def test_an_epoch_shows_each_row_once_in_copies_and_keeps_the_short_batch():
    images = torch.arange(20, dtype=torch.uint8).view(20, 1, 1, 1)
    share = Share(images, torch.arange(20), torch.arange(3, 13))
    batches = list(share.batches(4, seeded()))
    pixels, labels = map(torch.cat, zip(*batches, strict=True))
    assert [len(batch[1]) for batch in batches] == [4, 4, 2]
    assert sorted(labels.tolist()) == list(range(3, 13)) != labels.tolist()
    assert torch.equal(pixels.flatten(), labels / 255)
    for tensor in (*batches[0], *share.tensors()):
        tensor.zero_()
    assert images.flatten().tolist() == share.labels.tolist() == list(range(20))


def test_settings_override_the_augmentation_and_the_size(tmp_path):
    mini.cifar10(tmp_path)
    assert mini.load("cifar10", tmp_path).augment == Crop(flip=True)
    assert mini.load("cifar10", tmp_path, augmentation="Crop").augment == Crop(flip=False)
    data = mini.load("cifar10", tmp_path, augmentation="none", image_size=16)
    assert (data.augment, data.shape) == (None, (3, 16, 16))
    assert mini.agrees(data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_images": torch.zeros(4, 8, 8)}, r"images \(N, C, H, W\)"),
        ({"train_images": -torch.ones(4, 1, 8, 8)}, "not normalised"),
        ({"train_images": torch.full((4, 1, 8, 8), torch.nan)}, "not normalised"),
        ({"train_images": torch.zeros(4, 1, 8, 513)}, "512 pixels a side"),
        ({"test_images": torch.zeros(4, 3, 8, 8)}, "test images"),
        ({"train_labels": torch.arange(4.0)}, "integers from 0"),
        ({"train_labels": torch.arange(4) * 10**6}, "10,000 classes"),
        ({"train_labels": [0, 1, 2, 3]}, "torch tensors"),
        ({"mean": (0.5, 0.5)}, "mean and std"),
        ({"std": (0,)}, "mean and std"),
        ({"shares": [[0, 1], []]}, "client 1 .* no training images"),
        ({"shares": [[0, 4]]}, "not row numbers"),
    ],
)
def test_unusable_tensors_are_refused(change, message):
    images, labels = torch.zeros(4, 1, 8, 8), torch.arange(4)
    good = {"train_images": images, "test_images": images}
    with pytest.raises(InputError, match=message):
        ImageData(**good | {"train_labels": labels, "test_labels": labels} | change)
