"""BackdoorIndicator (Li and Dai, 2024), after the official ybdai7/Backdoor-indicator-defense.

The server plants a task of its own in each model that it sends out. Honest training erases it;
backdoor training keeps it alive for the target class.

The official runs use images of another data set and a server rate of 0.5. Here the default is
noise, the official code's other choice, so that no data is needed; the average is plain.
"""

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import State, Weights, first_names, snapshot, trainable
from fedml_filterfl.data.base import Shape, Share, as_pixels, check_size
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict
from fedml_filterfl.learning.evaluation import predict
from fedml_filterfl.models.base import first_order
from fedml_filterfl.settings.types import UserPath

BATCH_SIZE, MILESTONES = 64, (10, 20, 30, 160)


def _read_folder(folder: UserPath, count: int, shape: Shape) -> Tensor:
    """Return ``count`` of the folder's images, drawn at random, in the task's shape."""
    from fedml_filterfl.data.folders import find_images
    from fedml_filterfl.data.images import read_images

    files, (channels, height, width) = list(find_images(folder)), shape
    if len(files) < count:
        raise InputError(f"indicator_samples is {count}, but {folder} has {len(files)} images")
    chosen = [files[index] for index in torch.randperm(len(files))[:count].tolist()]
    images = as_pixels(read_images(chosen, (width, height)))
    return images if channels == 3 else images.mean(1, keepdim=True).repeat(1, channels, 1, 1)


@register_defense("indicator")
class BackdoorIndicator(Defense):
    """Plants a task of out-of-distribution images; drops uploads that still know a class of it."""

    class Settings(Options):
        images: UserPath | None = None
        """A folder of images from outside the task's classes. By default, uniform noise."""
        samples: PositiveInt = 800
        """Images in the planted task. They get balanced random labels."""
        epochs: PositiveInt = 200
        """Epochs of planting, before each round."""
        learning_rate: PositiveFloat = 0.005
        """SGD's rate while planting."""
        proximity: NonNegativeFloat = 0.2
        """Weight of the distance from the global model while planting."""
        threshold: float = Field(95.0, gt=0, le=100)
        """Exclude an upload with this accuracy, in per cent, on any class of the planted task."""
        start_round: PositiveInt = 1
        """First round with planting and testing."""

    settings: Settings
    role = "filters"

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        count = settings.samples
        if count < setup.classes:
            raise InputError(
                f"indicator_samples is {count}, fewer than the {setup.classes} classes"
            )
        check_size(count, setup.shape, 4)
        if settings.images:
            images = _read_folder(settings.images, count, setup.shape)
        else:
            images = torch.rand(count, *setup.shape)
        rows = torch.arange(count)
        self._task = Share(images.to(setup.device), (rows % setup.classes).to(setup.device), rows)
        self._buffers: Weights | None = None
        self._state = {"planted": torch.tensor(0), "failed": torch.tensor(0)}

    def state_dict(self) -> State:
        """Return the counts behind :meth:`cautions`. The task itself follows from the seed."""
        return dict(self._state)

    def load_state_dict(self, state: State) -> None:
        """Restore the counts."""
        self._state = dict(state)

    def cautions(self) -> list[str]:
        """Report a reduced budget, and rounds in which the test could not work."""
        cautions = self.reduced_budget("indicator", "samples", "epochs")
        planted, failed = int(self._state["planted"]), int(self._state["failed"])
        if not planted:
            cautions.append("'indicator' was plain averaging: indicator_start_round never came.")
        if failed:
            cautions.append(
                f"In {failed} of {planted} rounds, 'indicator' did not learn its planted task up "
                "to its own threshold. Raise indicator_epochs or lower indicator_proximity."
            )
        return cautions

    @torch.enable_grad()
    def before_broadcast(self, weights: Weights, round: int, generator: torch.Generator) -> Weights:
        """Plant the task. The model goes out with its old BatchNorm statistics."""
        settings, model = self.settings, self.setup.model
        if round < settings.start_round:
            return weights
        model.train().load_state_dict(weights)
        parameters = list(trainable(model).values())
        anchors = [parameter.detach().clone() for parameter in parameters]
        optimizer = torch.optim.SGD(
            parameters, settings.learning_rate, 0.9, weight_decay=5e-4, fused=True
        )
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, MILESTONES, 0.8)
        for _ in range(settings.epochs):
            for images, labels in self._task.batches(BATCH_SIZE, generator):
                if len(labels) > 1:  # BatchNorm can refuse one sample
                    norms = [
                        (p - anchor).norm() for p, anchor in zip(parameters, anchors, strict=True)
                    ]
                    loss = F.cross_entropy(first_order(model)(images), labels)
                    loss.add(torch.stack(norms).norm(), alpha=settings.proximity).backward()
                    optimizer.step()
                    optimizer.zero_grad()
            schedule.step()

        planted, names = snapshot(model), trainable(model)
        self._buffers = {
            n: planted[n] for n, first in first_names(model).items() if first not in names
        }
        failed = self._accuracies(planted).mean().cpu() < settings.threshold
        self._state = {
            "planted": self._state["planted"] + 1,
            "failed": self._state["failed"] + failed,
        }
        return weights | {name: planted[name].to(weights[name].device) for name in names}

    def aggregate(self, round: Round) -> Verdict:
        """Test each upload on the planted task. The score is its best class's accuracy."""
        decisions = [Decision()] * len(round.uploads)
        if round.number >= self.settings.start_round:
            decisions = [self._decide(upload) for upload in round.uploads]
        return Verdict(round.average(decisions), decisions)

    def _decide(self, upload: Weights) -> Decision:
        best, suspect = self._accuracies(upload).max(0)
        excluded = float(best) >= self.settings.threshold
        return Decision(float(best), excluded, int(suspect), "keeps the planted task" * excluded)

    def _accuracies(self, weights: Weights) -> Tensor:
        """Return the accuracy on each class, with the BatchNorm statistics of the planting."""
        if self._buffers is None:
            raise RuntimeError("'indicator' cannot test uploads: before_broadcast was never called")
        model, labels = self.setup.model, self._task.labels
        model.load_state_dict(weights | self._buffers)
        hits = labels[predict(model, self._task.images) == labels]
        return 100 * hits.bincount(minlength=self.setup.classes).double() / labels.bincount()
