import hashlib
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.data.partition import MIN_SAMPLES, partition
from fedml_filterfl.learning.task import load_task
from tests.support import tiny_config

LABELS = torch.arange(6000) % 10


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=300),
    st.none() | st.floats(0.001, 100),
    st.integers(0, 2**63 - 1),
    st.data(),
)
def test_each_image_goes_to_one_client_and_none_is_starved(labels, alpha, seed, data):
    clients = data.draw(st.integers(1, len(labels)))
    shares = partition(torch.tensor(labels), clients, alpha, seed)
    assert len(shares) == clients
    assert sorted(torch.cat(shares).tolist()) == list(range(len(labels)))
    sizes = [len(share) for share in shares]
    assert min(sizes) >= min(MIN_SAMPLES, len(labels) // clients)
    assert alpha is not None or max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("alpha", [None, 0.5])
def test_the_shares_depend_only_on_the_seed(alpha):
    def digest(seed):
        torch.rand(1)
        return hashlib.md5(torch.cat(partition(LABELS, 20, alpha, seed)).numpy()).hexdigest()

    assert digest(1) == digest(1) != digest(2)


def test_a_smaller_alpha_gives_each_client_fewer_classes():
    def entropy(alpha):
        counts = [LABELS[rows].bincount() for rows in partition(LABELS, 30, alpha, 0)]
        return sum(torch.special.entr(c / c.sum()).sum() for c in counts) / 30

    assert entropy(0.1) + 0.2 < entropy(0.5) < entropy(1.0) < entropy(None) - 0.2


def test_more_clients_than_images_is_refused():
    with pytest.raises(InputError, match=r"client_num_in_total \(6\) is more than the 5"):
        partition(LABELS[:5], 6, 0.5, 0)


def test_the_task_counts_each_clients_labels():
    task = load_task(tiny_config().settings)
    expected = [client.tensors()[1].bincount(minlength=4) for client in task.clients]
    assert torch.equal(task.label_counts, torch.stack(expected))


@pytest.mark.parametrize(("images", "clients"), [(1437, 100), (6000, 100), (1437, 20)])
def test_skew_never_falls_as_alpha_does(images, clients):
    def classes_each(alpha):
        labels = LABELS[:images]
        draws = (partition(labels, clients, alpha, seed) for seed in range(5))
        return fmean(len(labels[rows].unique()) for shares in draws for rows in shares)

    found = [classes_each(alpha) for alpha in (10, 1, 0.3, 0.1, 0.01, 1e-3, 1e-9)]
    assert found == sorted(found, reverse=True)
    assert found[-1] < 1.2
