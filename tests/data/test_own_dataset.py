import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import DATASETS
from fedml_filterfl.data import loading
from fedml_filterfl.data.base import as_pixels
from fedml_filterfl.learning.task import load_task
from tests.support import tiny_config

IMAGES = torch.randint(256, (20, 3, 8, 10), generator=torch.Generator().manual_seed(0)).byte()
LABELS = torch.arange(20) % 4


class Items(Dataset):
    def __init__(self, image=lambda x: x, label=int):
        self.image, self.label = image, label

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, row):
        return self.image(IMAGES[row]), self.label(LABELS[row])


class Stream(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS, strict=True)


def load_data(settings):
    return loading.load_data(settings)[0]


@pytest.fixture
def settings_for(monkeypatch):
    def build(function, **values):
        DATASETS.entries()
        monkeypatch.setitem(DATASETS._entries, "own", function)
        return tiny_config(dataset="own", **values).settings

    return build


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(IMAGES, LABELS),
        Stream(),
        Items(lambda x: x / 255, np.int32),
        Items(lambda x: x.double().numpy() / 255),
        Items(lambda x: x.permute(1, 2, 0).numpy()),
        Items(lambda x: Image.fromarray(x.permute(1, 2, 0).numpy())),
    ],
)
def test_any_usual_item_gives_the_same_pixels(settings_for, dataset):
    data = load_data(settings_for(lambda _: (dataset, dataset)))
    torch.testing.assert_close(as_pixels(data.train_images), IMAGES / 255)
    assert torch.equal(data.test_labels, LABELS)
    assert data.mean == pytest.approx((IMAGES / 255).mean((0, 2, 3)).tolist(), abs=1e-4)


def test_grey_images_get_a_channel_and_mixed_sizes_follow_image_size(settings_for):
    mixed = Items(lambda x: Image.fromarray(x[0, :, : 6 + int(x[0, 0, 0]) % 4].numpy()))
    with pytest.raises(InputError, match="set image_size"):
        load_data(settings_for(lambda _: (mixed, mixed)))
    assert load_data(settings_for(lambda _: (mixed, mixed), image_size=12)).shape == (1, 12, 12)


def test_one_dataset_is_split_without_overlap_the_same_for_every_seed(settings_for):
    data, other = (load_data(settings_for(lambda _: Items(), random_seed=s)) for s in (0, 1))
    both = torch.cat([data.train_images, data.test_images])
    assert (len(data.test_images), len(both.unique(dim=0))) == (4, 20)
    assert torch.equal(data.test_images, other.test_images)
    assert "held out" in data.cautions[0]


def test_a_list_of_datasets_gives_the_clients(settings_for):
    def own(settings):
        return [Subset(Items(), [5, 6, 7]), Subset(Items(), [0])], Items()

    task = load_task(settings_for(own, client_num_in_total=2, client_num_per_round=2))
    assert [client.tensors()[1].tolist() for client in task.clients] == [[1, 2, 3], [0]]
    with pytest.raises(InputError, match="set client_num_in_total to 2, not 10"):
        load_task(settings_for(own))


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "must return .* not None"),
        ((DataLoader(Items()), DataLoader(Items())), "as torch Datasets"),
        (TensorDataset(IMAGES), "item 0: .* not a pair"),
        (Subset(Items(), []), "empty Dataset"),
        (Items(lambda x: x / 127.5 - 1), "Leave out Normalize"),
        (Items(lambda x: x.float()), r"uint8, or floats in \[0, 1\]"),
        (Items(lambda x: x.flatten()), r"not \(240,\)"),
        (Items(lambda x: x.flip(2) if torch.rand(1) < 0.5 else x), "random transforms"),
        (Items(label=lambda y: "cat"), "one integer, not 'cat'"),
        (Items(label=lambda y: y / 2), "one integer"),
        (Items(label=lambda y: 6 // (2 - int(y))), "item 2: ZeroDivisionError"),
    ],
)
def test_an_unusable_dataset_is_explained(settings_for, returned, message):
    with pytest.raises(InputError, match=message):
        load_data(settings_for(lambda _: returned))


def test_a_failing_function_is_located(settings_for):
    with pytest.raises(InputError, match=r"'own' failed at .*test_own_dataset.py:\d+: KeyError"):
        load_data(settings_for(lambda _: {}["path"]))
