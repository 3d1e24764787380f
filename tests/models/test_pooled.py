"""The fused backward pass gives what PyTorch gives."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedml_filterfl.models.base import first_order
from fedml_filterfl.models.cnn import cnn
from fedml_filterfl.settings import Settings


@given(
    st.tuples(st.integers(1, 4), st.integers(4, 23), st.integers(4, 23)),
    st.integers(1, 9),
    st.integers(1, 3),
    st.sampled_from([torch.channels_last, torch.contiguous_format]),
    st.integers(0, 2**31),
)
def test_the_fused_cnn_has_pytorchs_own_gradients(shape, width, count, layout, seed):
    torch.manual_seed(seed)
    model = cnn(shape, 3, Settings(model_width=width)).to(memory_format=layout)
    images, weights = torch.randn(count, *shape, requires_grad=True), torch.randn(count, 3)
    plain, fused = (
        torch.autograd.grad((network(images) * weights).sum(), [images, *model.parameters()])
        for network in (model, first_order(model))
    )
    torch.testing.assert_close(fused, plain)
    [alone] = torch.autograd.grad(
        (first_order(model.requires_grad_(False))(images) * weights).sum(), images
    )
    torch.testing.assert_close(alone, plain[0])


def test_a_changed_or_hooked_cnn_is_not_fused():
    plain, hooked, changed = (cnn((1, 28, 28), 3, Settings()) for _ in range(3))
    hooked.conv2.register_forward_hook(lambda *_: None)
    changed.conv1 = nn.Conv2d(1, 16, 3)
    assert first_order(plain) is not plain
    for model in (hooked, changed, plain[:3], plain.double()):
        assert first_order(model) is model
