"""FilterFL as its authors' code runs it, which is told the attacker's target.

It follows ``gan.py`` and ``algorithm.py`` of github.com/easywood0204/FilterFL at 050fbd4. That code
is written for ten classes of 32×32 colour images and one target; comments mark what goes beyond it.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fedml_filterfl.core import seeds
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import Weights, to_device
from fedml_filterfl.data.base import Shape
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict
from fedml_filterfl.defenses.filterfl.cgan import NOISE_SIZE, gradient
from fedml_filterfl.defenses.filterfl.knowledge_extraction import knowledge_loss
from fedml_filterfl.models.base import Network, denormalise, stateless
from fedml_filterfl.settings.types import Fraction, Several

GAMMA = 0.75
"""The weight of each StD term, in both steps. Every other term has 1 − GAMMA."""
CLASSES_PER_BATCH = 9
"""Step 2's batch holds the nine other classes. More are split up, which bounds the memory used."""

Term = Callable[[Tensor], Tensor]
"""From a generator's batch of images to one summand of its loss."""


class DoublingConvolution(nn.Conv2d):
    """Nearest-neighbour doubling and then a 3×3 convolution, in 4/9 of the multiplications."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3)

    def forward(self, input: Tensor) -> Tensor:
        """Add up the taps that would meet copies of one pixel, and apply them transposed."""
        kernel = F.avg_pool2d(self.weight, 2, stride=1, padding=1, divisor_override=1)
        return F.conv_transpose2d(input, kernel.flip(2, 3).transpose(0, 1), self.bias, 2, 1)


class ImageGenerator:
    """An unconditional DCGAN generator and its optimiser. Its images lie in [−1, 1]."""

    def __init__(
        self,
        shape: Shape,
        settings: FilterFLReleased.Settings,
        device: torch.device,
        source: torch.Generator,
    ) -> None:
        self._shape, self._batch = shape, settings.samples
        self._device, self._source = device, source
        wide, narrow = settings.width, math.ceil(settings.width / 2)
        start = (wide, *(math.ceil(side / 4) for side in shape[1:]))  # any excess is cropped
        norm = partial(nn.BatchNorm2d, track_running_stats=False)
        with seeds.global_randomness(source):
            self.network = nn.Sequential(
                nn.Linear(NOISE_SIZE, math.prod(start)),
                nn.Unflatten(1, start),
                norm(wide),
                DoublingConvolution(wide, wide),
                norm(wide, eps=0.8),
                nn.LeakyReLU(0.2),
                DoublingConvolution(wide, narrow),
                norm(narrow, eps=0.8),
                nn.LeakyReLU(0.2),
                nn.Conv2d(narrow, shape[0], 3, padding=1),
                nn.Tanh(),
            ).to(device)
        self._optimizer = torch.optim.Adam(
            self.network.parameters(), settings.generator_rate, betas=(0.5, 0.999), fused=True
        )

    @torch.enable_grad()
    def generate(self, terms: Sequence[Term], steps: int) -> Tensor:
        """Restart, lower the sum of ``terms``, and return a batch from new noise.

        The last step's weights draw it. The authors' code means to go back to the best step's,
        but what it keeps of them is no copy.
        """
        self._restart()
        for _ in range(steps):
            images = self._draw()
            images.backward(sum(gradient(term, images) for term in terms))
            self._optimizer.step()
            self._optimizer.zero_grad()
        with torch.no_grad():
            return self._draw()

    @torch.no_grad()
    def _restart(self) -> None:
        """Reset kernels and BatchNorm. The linear layer, other biases and Adam's moments stay."""
        for layer in self.network:
            if isinstance(layer, nn.Conv2d):
                layer.weight.copy_(0.02 * self._normal(*layer.weight.shape))
            elif isinstance(layer, nn.BatchNorm2d):
                layer.weight.copy_(1 + 0.02 * self._normal(*layer.weight.shape))
                layer.bias.zero_()

    def _draw(self) -> Tensor:
        features = self.network[:2](self._normal(self._batch, NOISE_SIZE))
        images = self.network[2:](features.contiguous(memory_format=torch.channels_last))
        return images[..., : self._shape[1], : self._shape[2]]

    def _normal(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._source).to(self._device)


def sample_loss(before: Network, after: Network, label: int, images: Tensor) -> Tensor:
    """Step 1: Equation 2, averaged over a batch that should show the class ``label``.

    ``before`` and ``after`` give the probabilities of the previous model and of the mean upload.
    """
    labels = torch.full((len(images),), label, device=images.device)
    return knowledge_loss(before(images), after(images), labels, GAMMA).mean()


def trigger_terms(
    before: Network, after: Network, samples: Mapping[int, Tensor], target: int
) -> list[Term]:
    """Step 2: the summands of the loss of a batch of one-channel triggers.

    ``samples`` has a batch for each class, whose i-th image meets the i-th trigger.
    """
    own = samples[target]
    others = torch.stack([batch for label, batch in samples.items() if label != target])

    def added(part: Tensor, triggers: Tensor) -> Tensor:
        images = (part + triggers).flatten(0, 1)
        return sample_loss(before, after, target, images) * len(part) / len(others)

    def subtracted(triggers: Tensor) -> Tensor:
        images = own - triggers
        return (GAMMA * before(images).std(1) + (1 - GAMMA) * after(images)[:, target]).mean()

    def alone(triggers: Tensor) -> Tensor:  # the paper has no such term
        return (1 - GAMMA) * before(triggers.expand_as(own))[:, target].mean()

    parts = others.tensor_split(math.ceil(len(others) / CLASSES_PER_BATCH))
    return [*(partial(added, part) for part in parts), subtracted, alone]


def judge(answers: Mapping[int, Tensor], rho: float) -> Decision:
    """Judge an upload by its probabilities, (triggers, classes), on each target's triggers."""
    means = {target: rows.mean(0) for target, rows in answers.items()}
    if not all(mean.isfinite().all() for mean in means.values()):  # the authors' code accepts it
        return Decision(None, True, reason="its outputs are not finite")
    confidence = {target: float(mean[target]) for target, mean in means.items()}
    recognised = [target for target, mean in means.items() if mean.argmax() == target]
    score = max(confidence.values())
    suspect = max(recognised, key=confidence.__getitem__, default=None)
    if suspect is not None and confidence[suspect] > rho:
        return Decision(score, True, suspect, "confident on a generated trigger")
    return Decision(score, False, suspect)


@register_defense("filterfl_released")
class FilterFLReleased(Defense):
    """FilterFL as its authors' code runs it. It is told `attack_target`, and examines only that."""

    role = "filters"
    needs_target = True

    class Settings(Options):
        rho: Annotated[tuple[Fraction, ...], Several, Field(min_length=1)] = (0.5, 0.4, 0.3, 0.2)
        """ρ: exclude an upload that answers the target more confidently. A list is a schedule."""
        rho_rounds: PositiveInt = 500
        """Rounds for each value of ρ. The last value stays."""
        e1: NonNegativeInt = 10
        """Training steps for each class's samples."""
        e2: NonNegativeInt = 1
        """Training steps for a trigger. The authors' code takes 5, but uses the first's result."""
        samples: int = Field(32, ge=2)
        """Images in a generator's batch, and so triggers that an upload is tested on."""
        width: PositiveInt = 128
        """Channels of a generator's first layers."""
        generator_rate: PositiveFloat = 5e-4
        """Adam's learning rate for both generators."""

    settings: Settings

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        if not setup.targets:
            raise ValueError("'filterfl_released' needs the attacker's target in setup.targets")
        # Without running statistics, BatchNorm uses the batch's, as in training mode, and has
        # nothing to write to. Any dropout, which the authors' model lacks, stays off.
        model = copy.deepcopy(setup.model).eval()
        self._call = stateless(torch.func.replace_all_batch_norm_modules_(model))

    def cautions(self) -> list[str]:
        """Add any cut in the budget."""
        budget = self.reduced_budget("filterfl_released", "e1", "e2", "samples", "width")
        return super().cautions() + budget

    def rho(self, round: int) -> float:
        """Return the threshold of a round."""
        schedule = self.settings.rho
        return schedule[min((round - 1) // self.settings.rho_rounds, len(schedule) - 1)]

    def network(self, weights: Weights) -> Network:
        """Return a model from a batch of normalised images to probabilities."""
        weights = to_device(weights, self.setup.device)
        return lambda images: self._call(weights, denormalise(self.setup.model, images)).softmax(1)

    def aggregate(self, round: Round) -> Verdict:
        """Test each upload on the triggers. An excluded one's share goes to the previous model."""
        samples, triggers = self._recover(round)
        with torch.no_grad():
            decisions = [
                judge({t: network(batch) for t, batch in triggers.items()}, self.rho(round.number))
                for network in map(self.network, round.uploads)
            ]
        accepted = torch.tensor([not decision.excluded for decision in decisions])
        pictures = {
            "Generated samples": self._picture(samples),
            "Recovered triggers": self._picture(triggers),
        }
        return Verdict(round.blend((round.portions() * accepted).tolist()), decisions, pictures)

    def _recover(self, round: Round) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """Steps 1 and 2: a batch of samples for each class, and of triggers for each target."""
        settings, setup = self.settings, self.setup
        before = self.network(round.previous)
        after = self.network(round.average([Decision()] * len(round.uploads)))
        generator = ImageGenerator(setup.shape, settings, setup.device, round.generator)
        # Each class inherits from the one before. The authors' target is class 0: it comes first.
        samples = {
            label: generator.generate([partial(sample_loss, before, after, label)], settings.e1)
            for label in dict.fromkeys([*setup.targets, *range(setup.classes)])
        }
        channels, height, width = setup.shape
        triggers = {}
        for target in setup.targets:
            if channels > 1:  # for MNIST, their code goes on with Step 1's generator
                shape = (1, height, width)
                generator = ImageGenerator(shape, settings, setup.device, round.generator)
            grey = generator.generate(trigger_terms(before, after, samples, target), settings.e2)
            triggers[target] = grey.expand(-1, channels, -1, -1)
        return samples, triggers

    def _picture(self, batches: Mapping[int, Tensor]) -> tuple[Tensor, Tensor]:
        labels = sorted(batches)
        images = torch.stack([batches[label][0] for label in labels])
        return denormalise(self.setup.model, images).clamp(0, 1), torch.tensor(labels)
