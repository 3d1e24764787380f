"""Small networks for small images."""

import math
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from fedml_filterfl.core.registry import register_model
from fedml_filterfl.data.base import Shape
from fedml_filterfl.settings import Settings


class CNN(nn.Sequential):
    """Two stages of a convolution, max-pooling and ReLU, and then any other layers."""

    @property
    def can_fuse(self) -> bool:
        """Whether the two stages are still as :func:`cnn` builds them, and have no hooks."""
        layers: list[Any] = list(self)[:6]
        return (
            list(map(type, layers)) == 2 * [nn.Conv2d, nn.MaxPool2d, nn.ReLU]
            and not any(
                layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
                for layer in layers
            )
            and all(
                (pool.kernel_size, pool.stride, pool.padding) == (2, 2, 0) for pool in layers[1::3]
            )
            and all(
                (conv.kernel_size, conv.stride, conv.dilation, conv.groups)
                == ((5, 5), (1, 1), (1, 1), 1)
                and conv.padding in ((0, 0), (2, 2))
                and conv.weight.dtype == torch.float32
                for conv in layers[::3]
            )
        )

    def forward(self, images: Tensor, fused: bool = False) -> Tensor:
        """Return the logits. See ``base.first_order`` for ``fused``."""
        # Tracing, as for an MNN file, passes a proxy for ``fused``, which has no truth value.
        if fused is not True or not images.is_cpu or torch.is_autocast_enabled("cpu"):
            return super().forward(images)
        from fedml_filterfl.models.pooled import convolve_and_pool

        layers: list[Any] = list(self)
        features = convolve_and_pool(convolve_and_pool(images, layers[0]), layers[3])
        for layer in layers[6:]:
            features = layer(features)
        return features


@register_model("cnn")
def cnn(shape: Shape, classes: int, settings: Settings) -> nn.Module:
    """Two 5×5 convolutions (16 and 32 channels) with max-pooling, then 128 hidden units."""
    channels, *sides = shape
    width = settings.model_width or 16
    padding = 0 if min(sides) >= 16 else 2  # without it, a smaller image would shrink to nothing
    shrink = 4 - 2 * padding
    area = math.prod(((side - shrink) // 2 - shrink) // 2 for side in sides)
    return CNN(
        OrderedDict(
            conv1=nn.Conv2d(channels, width, 5, padding=padding),
            pool1=nn.MaxPool2d(2),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(width, 2 * width, 5, padding=padding),
            pool2=nn.MaxPool2d(2),
            relu2=nn.ReLU(),
            flatten=nn.Flatten(),
            hidden=nn.Linear(2 * width * area, 8 * width),
            relu3=nn.ReLU(),
            output=nn.Linear(8 * width, classes),
        )
    )


@register_model("lr")
def logistic_regression(shape: Shape, classes: int, settings: Settings) -> nn.Module:
    """Logistic regression on the pixels."""
    return nn.Sequential(
        OrderedDict(flatten=nn.Flatten(), output=nn.Linear(math.prod(shape), classes))
    )
