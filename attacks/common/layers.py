"""Finding a network's layers by running it, so that no attack depends on their names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

Layer = nn.Conv2d | nn.Linear


@contextmanager
def layer_inputs(model: nn.Module) -> Iterator[Mapping[Layer, Tensor]]:
    """Yield a mapping that a forward pass fills with each layer's input, in their order."""
    inputs: dict[Layer, Tensor] = {}
    hooks = [
        layer.register_forward_pre_hook(lambda layer, args: inputs.__setitem__(layer, args[0]))
        for layer in model.modules()
        if isinstance(layer, Layer)
    ]
    try:
        yield inputs
    finally:
        for hook in hooks:
            hook.remove()


def trace(model: nn.Module, images: Tensor) -> dict[Layer, Tensor]:
    """Return what each convolution and linear layer receives in eval mode, in forward order."""
    with layer_inputs(model) as inputs:
        model.eval()(images)
    return dict(inputs)
