"""VGG-16 (Simonyan and Zisserman, 2015) in its form for small images."""

from collections import OrderedDict

from torch import nn

from fedml_filterfl.core.registry import register_model
from fedml_filterfl.data.base import Shape
from fedml_filterfl.settings import Settings

STAGES = ((1, 1), (2, 2), (4, 4, 4), (8, 8, 8), (8, 8, 8))
"""Each convolution's channels, as a multiple of the width."""


@register_model("vgg16")
def vgg16(shape: Shape, classes: int, settings: Settings) -> nn.Module:
    """VGG-16 with BatchNorm: 13 convolutions of 64 to 512 channels, then one linear layer."""
    channels, width = shape[0], settings.model_width or 64
    features = nn.Sequential()
    for stage in STAGES:
        for multiple in stage:
            features.append(nn.Conv2d(channels, width * multiple, 3, padding=1, bias=False))
            channels = width * multiple
            features.extend([nn.BatchNorm2d(channels), nn.ReLU()])
        features.append(nn.MaxPool2d(2, ceil_mode=True))  # a side under 32 does not vanish
    return nn.Sequential(
        OrderedDict(
            features=features,
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            output=nn.Linear(channels, classes),
        )
    )
