"""Main-task accuracy (MA) and attack success rate (ASR), in per cent."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedml_filterfl.core.devices import images_per_pass
from fedml_filterfl.data.base import as_pixels


@torch.no_grad()
def predict(
    model: nn.Module, images: Tensor, stamp: Callable[[Tensor], Tensor] = lambda pixels: pixels
) -> Tensor:
    """Return each image's class in eval mode, or −1 where the model's output is not finite."""
    model.eval()
    batch_size = images_per_pass(images.device)
    logits = torch.cat([model(stamp(as_pixels(batch))) for batch in images.split(batch_size)])
    return logits.argmax(1).where(logits.isfinite().all(1), -1)


def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Return the share of clean images that get their own class."""
    return 100 * int((predict(model, images) == labels).sum()) / len(labels)


def attack_success(
    model: nn.Module, images: Tensor, labels: Tensor, stamp: Callable[[Tensor], Tensor], target: int
) -> float:
    """Return the share of triggered images that get ``target``, among those of other classes."""
    others = images[labels != target]
    return 100 * int((predict(model, others, stamp) == target).sum()) / len(others)
