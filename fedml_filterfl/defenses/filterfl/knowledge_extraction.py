"""FilterFL's Step 1: a sample for each class, which the uploads know and the old model does not."""

import torch
from torch import Tensor

from fedml_filterfl.defenses.base import Setup
from fedml_filterfl.defenses.filterfl import cgan
from fedml_filterfl.defenses.filterfl.cgan import Loss
from fedml_filterfl.defenses.filterfl.settings import FilterSettings
from fedml_filterfl.models.base import Network, denormalise


def knowledge_loss(before: Tensor, after: Tensor, classes: Tensor, gamma: float) -> Tensor:
    """Equation 2: γ₁ · StD(G(x)) + (1 − γ₁) · (1 − T(x)[l]), for each sample x of class l.

    ``before`` and ``after`` are the probabilities given by the previous global model G and by the
    mean upload T, shaped (samples, classes). StD is the sample standard deviation.
    """
    return gamma * before.std(1) + (1 - gamma) * (1 - after.gather(1, classes[:, None])[:, 0])


def knowledge_objective(previous: Network, mean_upload: Network, gamma: float) -> Loss:
    """Return Step 1's loss, which asks for samples that T recognises and G does not."""
    return lambda images, classes: knowledge_loss(
        previous(images).softmax(1), mean_upload(images).softmax(1), classes, gamma
    )


def extract_knowledge(
    settings: FilterSettings,
    setup: Setup,
    previous: Network,
    mean_upload: Network,
    generator: torch.Generator,
) -> Tensor:
    """Step 1: one sample for each class, from CGAN-1 and Equation 2."""
    loss = knowledge_objective(previous, mean_upload, settings.gamma1)
    outputs = cgan.generate(
        setup,
        lambda outputs, classes: loss(denormalise(setup.model, outputs), classes),
        generator,
        steps=settings.e1,
        rate=settings.generator_rate,
    )
    return denormalise(setup.model, outputs).clamp(0, 1)
