"""FilterFL exactly as printed: Algorithm 1 and Equations 2 to 4, over all classes.

Paper: "FilterFL: Knowledge Filtering-based Data-Free Backdoor Defense for Federated Learning".

Where the paper is silent we follow its released code: γ₁, Adam at 5e-4, 100 noise dimensions,
outputs read as normalised images, and λ₁ : λ₂ : (1 − λ₁ − λ₂) = 3 : 1 : 1. Unlike that code,
which examines only the attacker's true target, this examines every class, in eval mode.
"""

from functools import partial

import torch
from pydantic import NonNegativeInt, PositiveFloat, model_validator
from torch import Tensor

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import Weights, weighted_mean
from fedml_filterfl.defenses.base import Decision, Defense, Round, Verdict
from fedml_filterfl.defenses.filterfl import cgan
from fedml_filterfl.defenses.filterfl.knowledge_extraction import knowledge_objective
from fedml_filterfl.models.base import Network, denormalise
from fedml_filterfl.settings.types import Fraction


def superimpose(samples: Tensor, triggers: Tensor, classes: Tensor) -> Tensor:
    """Equation 3: add each trigger to every sample, but subtract it from its own class's sample.

    Returns (triggers, samples, C, H, W).
    """
    own = classes[:, None] == torch.arange(len(samples), device=classes.device)
    return samples + torch.where(own, -1.0, 1.0)[:, :, None, None, None] * triggers[:, None]


def trigger_loss(
    before: Tensor, after: Tensor, classes: Tensor, lambda1: float, lambda2: float
) -> Tensor:
    """Equation 4, for each trigger.

    ``before`` and ``after`` are the probabilities that the previous model and the mean upload give
    to the images of Equation 3, shaped (triggers, samples, classes).
    """
    rows = torch.arange(len(classes), device=classes.device)
    towards = after[rows, :, classes]  # (triggers, samples)
    own = towards[rows, classes]
    others = (towards.sum(1) - own) / (towards.shape[1] - 1)
    return lambda1 * before.std(2).mean(1) + lambda2 * (1 - others) + (1 - lambda1 - lambda2) * own


def judge(probabilities: Tensor, rho: float) -> Decision:
    """Algorithm 1, line 32. Row l holds one upload's probabilities for the trigger of class l."""
    recognised = probabilities.argmax(1).cpu() == torch.arange(len(probabilities))
    confidence = probabilities.diagonal().cpu().where(recognised, 0)
    score, suspect = float(confidence.max()), int(confidence.argmax())
    if not probabilities.isfinite().all():
        return Decision(None, True, reason="its outputs are not finite")
    if score > rho:
        return Decision(score, True, suspect, "confident on a generated trigger")
    return Decision(score, False, suspect if score else None)


@register_defense("filterfl_paper")
class FilterFLPaper(Defense):
    """Algorithm 1 of the FilterFL paper as printed, over all classes."""

    role = "filters"

    class Settings(Options):
        rho: Fraction = 0.5
        """ρ: exclude an upload more confident than this on a trigger. The paper's MNIST: 0.3."""
        e1: NonNegativeInt = 12
        """E₁: training steps of CGAN-1."""
        e2: NonNegativeInt = 15
        """E₂: training steps of CGAN-2."""
        gamma1: Fraction = 0.75
        """γ₁ of Equation 2."""
        lambda1: Fraction = 0.6
        """λ₁ of Equation 4."""
        lambda2: Fraction = 0.2
        """λ₂ of Equation 4."""
        generator_rate: PositiveFloat = 5e-4
        """Adam's learning rate for both generators."""
        fresh_noise: bool = True
        """Draw z anew at every step, as Algorithm 1 does."""
        step2_rounds: NonNegativeInt | None = None
        """Run Step 2 only in this many first rounds: 0 for Table 11, 400 to 1600 for Table 12."""

        @model_validator(mode="after")
        def _weights_fit(self) -> FilterFLPaper.Settings:
            if self.lambda1 + self.lambda2 > 1:
                raise ValueError("lambda1 + lambda2 must be at most 1")
            return self

    settings: Settings

    def aggregate(self, round: Round) -> Verdict:
        """Algorithm 1, lines 9 to 35."""
        settings, setup = self.settings, self.setup
        previous = self._network(round.previous)
        mean_upload = self._network(weighted_mean(round.uploads, [1] * len(round.uploads)))
        generate = partial(
            cgan.generate,
            setup,
            generator=round.generator,
            rate=settings.generator_rate,
            fresh_noise=settings.fresh_noise,
        )
        knowledge = knowledge_objective(previous, mean_upload, settings.gamma1)
        samples = triggers = generate(knowledge, steps=settings.e1)

        def filtering(candidates: Tensor, classes: Tensor) -> Tensor:
            images = superimpose(samples, candidates, classes)
            before, after = (
                network(images.flatten(0, 1)).softmax(1).unflatten(0, images.shape[:2])
                for network in (previous, mean_upload)
            )
            return trigger_loss(before, after, classes, settings.lambda1, settings.lambda2)

        if settings.step2_rounds is None or round.number <= settings.step2_rounds:
            triggers = generate(filtering, steps=settings.e2, images_per_class=setup.classes)
        with torch.no_grad():
            decisions = [
                judge(self._network(upload)(triggers).softmax(1), settings.rho)
                for upload in round.uploads
            ]
        pictures = {
            title: (denormalise(setup.model, images).clamp(0, 1), torch.arange(setup.classes))
            for title, images in (("Generated samples", samples), ("Recovered triggers", triggers))
        }
        return Verdict(round.average(decisions), decisions, pictures)

    def _network(self, weights: Weights) -> Network:
        """Return a model that takes normalised images: the paper adds images in that space."""
        network = self.setup.network(weights)
        return lambda images: network(denormalise(self.setup.model, images))
