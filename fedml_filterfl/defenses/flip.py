"""FLIP (Zhang et al., 2023), after the official code in KaiyuanZh/FLIP.

Honest clients invert triggers from the model as they train, and train on stamped images with their
true labels. The server only averages. At test time, unconfident predictions are refused.

Departures from the official code: clients keep the run's own recipe, where it has Adam for 8 or 10
epochs. The warm-up inverts all classes at once, on the model received. Masks start faint and
random, where its CIFAR-10 mask starts on its own test trigger. A mask that is too large costs the
batch its stamps, not its training step. The defaults are its CIFAR-10 values, but for ``share``.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import nest, unnest
from fedml_filterfl.data.base import Batch
from fedml_filterfl.defenses.base import FedAvg, Setup
from fedml_filterfl.defenses.common.inversion import invert, mask_sizes, stamp
from fedml_filterfl.learning.training import LocalRound, fit
from fedml_filterfl.models.base import first_order

RANDOM_CHOICE, CACHED_PAIRS, IMAGES_PER_PASS = 0.3, 90, 256
Pair = tuple[int, int]
"""A source class and a target class."""


class FlipSettings(Options):
    """FLIP's budgets and thresholds."""

    warmup_steps: PositiveInt = 600
    """Inversion steps for each class, in a client's first local round."""
    samples: PositiveInt = 5
    """Images of each class in the warm-up. Later, a source class needs more in its batch."""
    steps: PositiveInt = 200
    """Inversion steps for a newly chosen pair of classes, on every other batch."""
    refine_steps: NonNegativeInt = 50
    """Inversion steps for that pair on the next batch. With 0 its triggers are reused."""
    success: float = Field(0.85, gt=0, le=1)
    """Share of its images that an inverted trigger must flip."""
    largest_mask: float = Field(0.25, gt=0, le=1)
    """A pair's trigger is not stamped if its mask covers more than this share of the image."""
    share: float = Field(0.5, gt=0, le=1)
    """Share of a batch's source images that is stamped."""
    confidence: float = Field(0.4, ge=0, lt=1)
    """τ: at test time, a prediction less confident than this is a miss for MA and ASR alike."""


class Hardening:
    """A client's data for one round, with inverted triggers stamped on each batch drawn."""

    def __init__(self, local: LocalRound, settings: FlipSettings, setup: Setup) -> None:
        self._turn, self._settings, self._setup = local, settings, setup
        self._warmup: list[int] = []
        self._pairs: list[Pair] = []
        self._sizes: dict[Pair, float] = {}
        self.state = {name: tensor.clone() for name, tensor in unnest("flip", local.memory).items()}
        if not self.state:
            self._warm_up()

    def __len__(self) -> int:
        return len(self._turn.data)

    def tensors(self) -> Batch:
        """Refuse: a trainer that takes all data at once would train without FLIP."""
        raise RuntimeError("'flip' needs a trainer that draws its batches one at a time")

    def batches(self, size: int, generator: torch.Generator) -> Iterator[Batch]:
        """Yield an epoch. Each batch's triggers come from the model as it then is."""
        for images, labels in self._turn.data.batches(size, generator):
            if self._warmup:
                target = self._warmup.pop(0)
                self._stamp(images, labels != target, self.state["universal"][target])
            else:
                self._harden(images, labels)
            yield images, labels

    def _warm_up(self) -> None:
        """Invert one trigger for each class; its size is every class's distance to that one."""
        settings, classes = self._settings, self._setup.classes
        images, labels = self._turn.data.tensors()
        rows = torch.cat([(labels == c).nonzero()[: settings.samples, 0] for c in range(classes)])
        images, labels = images[rows], labels[rows]
        found = []
        for targets in torch.arange(classes).split(max(1, IMAGES_PER_PASS // len(rows))):
            starts = torch.stack([self._faint() for _ in targets])
            sources = labels != targets.to(labels.device)[:, None]
            found.append(
                self._invert(images, sources, targets, starts, settings.warmup_steps, 1e-3)
            )
        universal = torch.cat(found)
        sizes = mask_sizes(universal)
        distance = sizes.repeat(classes, 1).fill_diagonal_(0)
        self.state = {
            "universal": universal,
            "distance": distance,
            "priority": distance / distance.max().clamp(min=1e-12),
            "pairs": labels.new_empty(0, 2),
            "triggers": universal[:0],
        }
        # With fewer batches than classes, the nearest classes are those most worth hardening.
        self._warmup = [target for target in sizes.argsort(stable=True).tolist() if sizes[target]]

    def _harden(self, images: Tensor, labels: Tensor) -> None:
        """Choose a pair of classes and invert it, or refine the last batch's; then stamp."""
        settings, refining = self._settings, bool(self._pairs)
        counts = labels.bincount(minlength=self._setup.classes).cpu()
        pairs = self._pairs or self._choose(counts)
        self._pairs = [] if refining else pairs
        if not pairs:
            return
        sources, targets = torch.tensor(pairs, device=labels.device).T
        members, triggers = labels == sources[:, None], torch.stack(list(map(self._recall, pairs)))
        if not refining:
            self._sizes = {}
            triggers = self._invert(images, members, targets, triggers, settings.steps, 1e-3)
        elif settings.refine_steps:
            triggers = self._invert(images, members, targets, triggers, settings.refine_steps, 1e-2)
        else:
            triggers = (
                triggers
                * torch.tensor([p in self._sizes for p in pairs]).to(triggers)[:, None, None, None]
            )
        for pair, rows, trigger, size in zip(
            pairs, members, triggers, mask_sizes(triggers).tolist(), strict=True
        ):
            if size:
                self._remember(pair, trigger)
                self._sizes[pair] = (self._sizes.get(pair, size) + size) / 2
                if size <= settings.largest_mask * trigger[0].numel():
                    self._stamp(images, rows, trigger)
            if refining:
                self._reprioritise(pair)

    def _choose(self, counts: Tensor) -> list[Pair]:
        """Return a pair, and its reverse if the batch has enough of both classes."""
        generator, classes = self._turn.generator, len(counts)
        enough = counts > min(self._settings.samples, int(counts.max()) - 1)
        priority = self.state["priority"].cpu()
        if torch.rand((), generator=generator) < RANDOM_CHOICE:
            priority = torch.rand(classes, classes, generator=generator)
        priority = priority.where(enough[:, None], -math.inf).fill_diagonal_(-math.inf)
        source, target = divmod(int(priority.argmax()), classes)
        return [(source, target), (target, source)] if enough[target] else [(source, target)]

    def _reprioritise(self, pair: Pair) -> None:
        """Favour the pairs whose distance is still growing."""
        last = float(self.state["distance"][pair])
        size = self._sizes.get(pair, last)
        growth = (size - last) / last if last else 0
        self.state["priority"][pair] = (self.state["priority"][pair] + growth) / 2
        self.state["distance"][pair] = size

    def _invert(
        self,
        images: Tensor,
        members: Tensor,
        targets: Tensor,
        starts: Tensor,
        steps: int,
        cost: float,
    ) -> Tensor:
        """Invert each trigger on its row of ``members``, a mask of the images."""
        model, (owners, rows) = self._turn.model, members.nonzero().T
        if not len(rows):
            return torch.zeros_like(starts)
        training, targets = model.training, targets.to(images.device)
        found = invert(
            first_order(model.eval()),
            images[rows],
            owners,
            targets,
            starts,
            steps=steps,
            cost=cost,
            success=self._settings.success,
        )
        model.train(training)
        return found * members.any(1)[:, None, None, None]

    def _stamp(self, images: Tensor, sources: Tensor, trigger: Tensor) -> None:
        """Stamp a share of the ``sources``: the first ones, as the batch is shuffled."""
        rows = sources.nonzero()[:, 0]
        rows = rows[: int(self._settings.share * len(rows))]
        images[rows] = stamp(images[rows], trigger)

    def _faint(self) -> Tensor:
        channels, *sides = self._setup.shape
        trigger = torch.rand(1 + channels, *sides, generator=self._turn.generator)
        trigger[0] *= 0.1
        return trigger.to(next(self._turn.model.parameters()).device)

    def _recall(self, pair: Pair) -> Tensor:
        """Return the pair's last trigger, or else its target's from the warm-up, or a faint one."""
        cached = self.state["triggers"][self._is_cached(pair)]
        trigger = cached[0] if len(cached) else self.state["universal"][pair[1]]
        return trigger if trigger.any() else self._faint()

    def _remember(self, pair: Pair, trigger: Tensor) -> None:
        state, others = self.state, ~self._is_cached(pair)
        for name, entry in (("pairs", state["pairs"].new_tensor(pair)), ("triggers", trigger)):
            state[name] = torch.cat([entry[None], state[name][others][: CACHED_PAIRS - 1]])

    def _is_cached(self, pair: Pair) -> Tensor:
        return (self.state["pairs"] == self.state["pairs"].new_tensor(pair)).all(1)


class Confident(nn.Module):
    """A model that answers NaN where its top probability is under a threshold."""

    def __init__(self, model: nn.Module, threshold: float) -> None:
        super().__init__()
        self.model, self.threshold = model, threshold

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of the confident predictions."""
        logits = self.model(images)
        return logits.where(logits.softmax(1).amax(1, keepdim=True) >= self.threshold, math.nan)


@register_defense("flip")
class FLIP(FedAvg):
    """Honest clients invert triggers and train against them; unsure predictions are refused."""

    Settings = FlipSettings
    settings: FlipSettings
    role = "trains"

    def cautions(self) -> list[str]:
        """Report a reduced budget, and that MA and ASR count refusals."""
        cautions = self.reduced_budget("flip", "warmup_steps", "samples", "steps", "refine_steps")
        if threshold := self.settings.confidence:
            cautions.append(
                f"'flip' refuses predictions with confidence under {threshold}; MA and ASR count "
                "them as misses. The saved model does not refuse."
            )
        return cautions

    def train_client(self, local: LocalRound, train: Callable[[LocalRound], None] = fit) -> None:
        """Train as usual, on batches with inverted triggers."""
        data = Hardening(local, self.settings, self.setup)
        train(replace(local, data=data))
        local.memory.update(nest("flip", data.state))

    def deployed(self, model: nn.Module) -> nn.Module:
        """Refuse unconfident predictions."""
        return Confident(model, self.settings.confidence)
