"""A plugin of odd models: frozen, tied, shared and wrapped, with buffers that never change."""

import torch
from torch import nn

from fedml_filterfl import register_model


class Odd(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 4, 3, stride=3), nn.GroupNorm(2, 4)
        self.second, self.hidden = nn.Conv2d(4, 4, 3), nn.Linear(16, 8)
        self.middle = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.output = nn.Linear(8, classes)

    def forward(self, images):
        features = self.second(self.norm(self.first(images)).relu()).flatten(1)
        return self.output(self.middle(self.mix(self.hidden(features)).relu()))

    def mix(self, features):
        return features


class Masked(Odd):
    def __init__(self, classes):
        super().__init__(classes)
        self.register_buffer("mask", torch.full((8, 8), -torch.inf).triu(1))
        self.register_buffer("scale", torch.tensor(0.7).expand(8))
        self.register_buffer("used", torch.ones(8, dtype=torch.bool))
        self.gain, self.spare = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.ones(3))

    def mix(self, features):
        return self.gain * self.scale * self.used * (features @ self.mask.softmax(1).T)


@register_model("frozen_first")
def frozen_first(shape, classes, settings):
    model = Odd(classes)
    model.first.requires_grad_(False)
    model.hidden.bias.requires_grad_(False)
    return model


@register_model("frozen_encoder")
def frozen_encoder(shape, classes, settings):
    model = Odd(classes).requires_grad_(False)
    model.output.requires_grad_()
    return model


@register_model("tied")
def tied(shape, classes, settings):
    model = Odd(classes)
    model.middle[2].weight = model.middle[0].weight
    return model


@register_model("shared_and_wrapped")
def shared_and_wrapped(shape, classes, settings):
    model = Odd(classes)
    model.middle[2] = model.middle[0]
    model.second = nn.DataParallel(model.second)
    return nn.DataParallel(model)


@register_model("masked")
def masked(shape, classes, settings):
    return Masked(classes)


@register_model("reparametrised")
def reparametrised(shape, classes, settings):
    model = Odd(classes)
    model.norm = nn.BatchNorm2d(4).requires_grad_(False)
    nn.utils.parametrizations.weight_norm(model.second)
    nn.utils.parametrizations.spectral_norm(model.hidden)
    model.register_buffer("nothing", torch.zeros(0))
    model.register_buffer("precise", torch.tensor(0.1, dtype=torch.float64))
    return torch.compile(model)
