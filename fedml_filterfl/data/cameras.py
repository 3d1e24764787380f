"""Feature skew: some clients see their images through a camera of their own."""

import torch
from torch import Tensor

from fedml_filterfl.core import seeds
from fedml_filterfl.data.base import as_pixels

GAIN, OFFSET, BLUR, NOISE = 0.25, 0.08, 1.0, 0.05
"""The most that a camera scales and shifts a channel by, and its largest σ of blur and of noise."""


def blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """Blur each image with a Gaussian of its own σ, shaped (N, 1, 1, 1), in pixels."""
    kernels = []
    for side in images.shape[2:]:
        distances = torch.arange(side)[:, None] - torch.arange(side)
        kernels.append((-0.5 * (distances / sigmas) ** 2).softmax(-1))
    return kernels[0] @ images @ kernels[1].mT


def camera_owners(clients: int, share: float, seed: int) -> list[int]:
    """Return the clients with a camera. A larger share keeps those of a smaller one."""
    order = torch.randperm(clients, generator=seeds.generator(seed, "cameras"))
    return sorted(order[: int(share * clients + 0.5)].tolist())


def photograph(images: Tensor, seed: int, client: int) -> Tensor:
    """Return stored images with one client's colour cast, blur and noise."""
    generator = seeds.generator(seed, "camera", client=client)
    gain, offset = 2 * torch.rand(2, images.shape[1], 1, 1, generator=generator) - 1
    softness, grain = torch.rand(2, 1, 1, 1, 1, generator=generator)
    result = torch.empty_like(images)
    for batch, out in zip(images.split(256), result.split(256), strict=True):
        pixels = blur(as_pixels(batch).cpu(), (BLUR * softness).clamp(min=0.01))
        noise = NOISE * grain * torch.randn(pixels.shape, generator=generator)
        pixels = (pixels * (1 + GAIN * gain) + OFFSET * offset + noise).clamp(0, 1)
        out.copy_((255 * pixels).round() if images.dtype == torch.uint8 else pixels)
    return result
