import pytest
import torch

from fedml_filterfl.core.serialisation import pack, unpack


def test_values_order_layout_and_facts_survive():
    shared = torch.arange(6.0)
    tensors = {
        "z": torch.rand(4, 3, 5, 5).to(memory_format=torch.channels_last),
        "grey": torch.rand(4, 1, 5, 5).to(memory_format=torch.channels_last),
        "pointwise": torch.rand(4, 3, 1, 1).to(memory_format=torch.channels_last),
        "plain": torch.rand(4, 1, 5, 5),
        "transposed": torch.rand(2, 3).T,
        "shared": shared,
        "again": shared,
        "empty": torch.empty(0, 3),
        "counter": torch.tensor(3),
        "mask": torch.tensor([True, False]),
    }
    back, facts = unpack(pack(tensors, round=3, names=["a"]))
    assert facts == {"round": 3, "names": ["a"]}
    assert list(back) == list(tensors)
    for name, tensor in tensors.items():
        torch.testing.assert_close(back[name], tensor, rtol=0, atol=0, check_stride=True)


def test_views_are_stored_by_value():
    vector = torch.arange(6.0)
    views = {"middle": vector[2:4], "odd": vector[1::2], "wide": vector.expand(2, 6)}
    torch.testing.assert_close(unpack(pack(views))[0], views)


@pytest.mark.parametrize(
    "content",
    [b"", b"not safetensors", pack({"a": torch.ones(9)})[:-4]],
    ids=["empty", "text", "cut"],
)
def test_other_bytes_are_refused(content):
    with pytest.raises(ValueError):
        unpack(content)
