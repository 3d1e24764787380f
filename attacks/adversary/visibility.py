"""Noticing a trigger that leaves images as they were. Its ASR of 0 would pass for a defense."""

import math

import torch
from torch import Tensor

from fedml_filterfl.attacks.base import Trigger
from fedml_filterfl.core import seeds
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.data.base import as_pixels

SAMPLE, FAINT, NOTABLE_SHARE = 512, 2.5 / 255, 0.05


@torch.no_grad()
def _changes(trigger: Trigger, images: Tensor, labels: Tensor) -> Tensor:
    """Return the largest change to a pixel of each image, for a sample of those that ASR counts."""
    rows = (labels != trigger.goal.target).nonzero()[:, 0]
    batches = map(as_pixels, images[rows[:: math.ceil(len(rows) / SAMPLE)]].split(64))
    with seeds.global_randomness(torch.Generator()):
        return torch.cat([(trigger.stamp(b.clone()) - b).flatten(1).abs().amax(1) for b in batches])


def check_visible(trigger: Trigger, images: Tensor, labels: Tensor) -> None:
    """Refuse a trigger that changes none of the test images."""
    if not _changes(trigger, images, labels).any():
        raise InputError(
            "the trigger changes no pixel of the test images, as with a white patch on a white "
            "background. Choose another: badnets_brightness=0 gives a black patch, and "
            "attack_type=blended covers the whole image"
        )


def visibility_cautions(trigger: Trigger, images: Tensor, labels: Tensor) -> list[str]:
    """Say if many test images are all but unchanged."""
    share = float((_changes(trigger, images, labels) < FAINT).float().mean())
    if share < NOTABLE_SHARE:
        return []
    return [
        f"The trigger moves no pixel by more than 2/255 in {share:.0%} of the test images, "
        "which keeps ASR low whatever the defense."
    ]
