"""The conditional generator behind both FilterFL variants.

The "discriminators" of the paper's CGANs are frozen classifiers, so only a generator trains.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedml_filterfl.core import seeds
from fedml_filterfl.core.devices import images_per_pass
from fedml_filterfl.defenses.base import Setup

NOISE_SIZE = 100

Loss = Callable[[Tensor, Tensor], Tensor]
"""From some of the generator's outputs and their classes to one loss for each."""


def classes_per_pass(setup: Setup, images_per_class: int) -> int:
    """Return how many classes to push through a model at once, which bounds the memory used."""
    return max(1, images_per_pass(setup.device) // images_per_class)


@torch.enable_grad()
def generate(
    setup: Setup,
    loss: Loss,
    generator: torch.Generator,
    *,
    steps: int,
    rate: float,
    images_per_class: int = 1,
    fresh_noise: bool = False,
) -> Tensor:
    """Train a new generator to lower ``loss``; return its image, in [−1, 1], for each class.

    Args:
        setup: gives the image shape, the classes and the device.
        loss: summed over the classes, a few at a time.
        generator: the source of the initial weights and the noise.
        steps: Adam steps.
        rate: Adam's learning rate.
        images_per_class: how many images ``loss`` builds from one output.
        fresh_noise: draw new noise for every step, in place of one fixed draw.
    """
    initial = torch.Generator().manual_seed(seeds.draw_seed(generator))
    network = _generator_network(setup, initial).to(setup.device)
    optimizer = torch.optim.Adam(network.parameters(), rate, betas=(0.5, 0.999), fused=True)
    labels = torch.arange(setup.classes, device=setup.device)
    chunk = classes_per_pass(setup, images_per_class)

    def draw() -> Tensor:
        noise = torch.randn(setup.classes, NOISE_SIZE, generator=generator)
        return torch.cat([noise, torch.eye(setup.classes)], 1).to(setup.device)

    inputs = draw()
    for _ in range(steps):
        images = network(inputs)
        gradients = [
            gradient(lambda part, classes=classes: loss(part, classes), part)
            for part, classes in zip(images.split(chunk), labels.split(chunk), strict=True)
        ]
        images.backward(torch.cat(gradients))
        optimizer.step()
        optimizer.zero_grad()
        if fresh_noise:
            inputs = draw()
    with torch.no_grad():
        return network(inputs)


@torch.enable_grad()
def gradient(function: Callable[..., Tensor], at: Tensor) -> Tensor:
    """Return the gradient of the sum of ``function``, with zeros where it overflows."""
    at = at.detach().requires_grad_()
    return torch.autograd.grad(function(at).sum(), at)[0].nan_to_num_(0, 0, 0)


def _generator_network(setup: Setup, generator: torch.Generator) -> nn.Module:
    def linear(inputs: int, outputs: int) -> nn.Module:
        """Initialise as PyTorch does, but without its global generator."""
        layer = nn.utils.skip_init(nn.Linear, inputs, outputs)
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, -(inputs**-0.5), inputs**-0.5, generator)
        return layer

    channels, height, width = setup.shape
    return nn.Sequential(
        linear(NOISE_SIZE + setup.classes, 256),
        nn.LeakyReLU(0.2),
        linear(256, 512),
        nn.BatchNorm1d(512, track_running_stats=False),
        nn.LeakyReLU(0.2),
        linear(512, channels * height * width),
        nn.Tanh(),
        nn.Unflatten(1, (channels, height, width)),
    )
