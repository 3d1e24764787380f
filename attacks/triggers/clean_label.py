"""The label-consistent backdoor (Turner et al., 2019).

Only images of the target class are poisoned, and no label changes. Each is first made hard to
classify, so that the model leans on the patch. The authors perturb against a separate, robust
model, which a client lacks. Against the fixed global model, the local one just learns the
perturbation in place of the patch. So each batch is perturbed against the local model as it stands.
"""

from typing import ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fedml_filterfl.attacks.base import Poison, Quota
from fedml_filterfl.attacks.triggers.badnets import BadNets, PatchSettings
from fedml_filterfl.core.registry import register_attack
from fedml_filterfl.data.base import Batch, ClientData
from fedml_filterfl.learning.training import LocalRound
from fedml_filterfl.models.base import first_order

PATH_IN_RADII = 2.5


def perturb(model: nn.Module, images: Tensor, labels: Tensor, radius: float, steps: int) -> Tensor:
    """Raise the loss of the true labels by PGD, within an L∞ ball and within [0, 1]."""
    training = model.training
    model.eval()
    low, high = (images - radius).clamp(min=0), (images + radius).clamp(max=1)
    for _ in range(steps):
        images = images.detach().requires_grad_()
        [slope] = torch.autograd.grad(F.cross_entropy(first_order(model)(images), labels), images)
        images = (images.detach() + PATH_IN_RADII * radius / steps * slope.sign()).clamp(low, high)
    model.train(training)
    return images


@register_attack("clean_label")
class CleanLabel(BadNets):
    """The patch on perturbed images of the target class, which keep their labels."""

    class Settings(PatchSettings):
        radius: float = Field(0.3, gt=0, le=1)
        """The most that the perturbation changes a pixel in [0, 1]."""
        steps: PositiveInt = 5
        """PGD steps for each poisoned batch."""

    settings: Settings
    defaults: ClassVar = {
        "attack_poison_rate": 0.9,
        "attack_pool_data": True,
        "attack_epochs": 8,
        "attack_learning_rate": 0.03,
        "attack_anneal": True,
    }

    def usable(self, data: ClientData) -> int:
        """Count the images of the target class."""
        return int((data.tensors()[1] == self.goal.target).sum())

    def poisoner(self, local: LocalRound) -> Poison:
        """Poison a share of the images of the target class."""
        quota, settings = Quota(self.goal.poison_rate), self.settings

        def poison(images: Tensor, labels: Tensor) -> Batch:
            if len(rows := quota.pick(labels == self.goal.target)):
                hard = perturb(
                    local.model, images[rows], labels[rows], settings.radius, settings.steps
                )
                images[rows] = self.stamp(hard)
            return images, labels

        return poison
