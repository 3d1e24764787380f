"""A plugin file with a data set and a BatchNorm model small enough for hundreds of runs."""

import torch
from torch import nn

from fedml_filterfl import ImageData, register_dataset, register_model

SHAPE, CLASSES = (3, 12, 12), 4


@register_dataset("tiny")
def tiny(settings):
    """Noisy copies of four random pictures."""
    generator = torch.Generator().manual_seed(0)
    pictures = torch.rand(CLASSES, *SHAPE, generator=generator)
    labels = torch.arange(280) % CLASSES
    images = 0.6 * pictures[labels] + 0.3 * torch.rand(280, *SHAPE, generator=generator)
    return ImageData(images[:200], labels[:200], images[200:], labels[200:])


@register_model("tiny_bn")
def tiny_bn(shape, classes, settings):
    """Two convolutions with BatchNorm and two linear layers."""
    return nn.Sequential(
        nn.Conv2d(shape[0], 4, 3, stride=2, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Linear(72, 16),
        nn.ReLU(),
        nn.Linear(16, classes),
    )
