"""An attack, a data set and a model of your own."""

import math

import torch
from torch import nn

from fedml_filterfl import ImageData, Trigger, register_attack, register_dataset, register_model


@register_attack("corner")
class Corner(Trigger):
    """A white square in the bottom right corner."""

    def stamp(self, images):
        images = images.clone()
        images[..., -3:, -3:] = 1
        return images


@register_dataset("bars")
def bars(settings):
    """Noise with a bright row, whose position is the class."""
    labels = torch.randint(10, (1200,))  # the run's seed is in force here
    images = 0.5 * torch.rand(1200, 1, 16, 16)
    images[torch.arange(1200), :, labels] = 1
    return ImageData(images[:1000], labels[:1000], images[1000:], labels[1000:])


@register_model("mlp")
def mlp(shape, classes, settings):
    """One hidden layer."""
    layers = nn.Flatten(), nn.Linear(math.prod(shape), 64), nn.ReLU(), nn.Linear(64, classes)
    return nn.Sequential(*layers)
