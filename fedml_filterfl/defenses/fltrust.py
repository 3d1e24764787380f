"""FLTrust (Cao et al., 2021, "Byzantine-robust Federated Learning via Trust Bootstrapping").

The root set is drawn once from the training data, and stays with its clients too. The server takes
as many steps on it as a client of mean size does, with that round's recipe: the root update's norm
caps the global step, so fewer would slow training. BatchNorm statistics are averaged by trust.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from pydantic import PositiveInt
from torch import Tensor

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import Weights, snapshot, to_device
from fedml_filterfl.data.base import Batch, ClientData
from fedml_filterfl.defenses.base import Defense, Round, Verdict, decide
from fedml_filterfl.defenses.common.geometry import cosines, ratio
from fedml_filterfl.learning.training import LocalRound, fit


def trust_factors(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return each update's cosine with the last one, the root's, and its factor in the step."""
    similarity, norms = cosines(gram)[-1, :-1], gram.diagonal().sqrt()
    trust = similarity.clamp(min=0)
    return similarity, ratio(trust, trust.sum()) * ratio(norms[-1], norms[:-1])


@dataclass(frozen=True)
class _Repeated:
    """Data whose epoch lasts a given number of batches."""

    data: ClientData
    steps: int

    def __len__(self) -> int:
        return len(self.data)

    def batches(self, size: int, generator: torch.Generator) -> Iterator[Batch]:
        epochs = (self.data.batches(size, generator) for _ in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(epochs), self.steps)

    def tensors(self) -> Batch:
        return self.data.tensors()


@register_defense("fltrust")
class FLTrust(Defense):
    """Weights updates by their agreement with the server's own, trained on clean data."""

    class Settings(Options):
        samples: PositiveInt = 100
        """Clean training images on the server."""
        steps: PositiveInt | None = None
        """The server's training steps a round. By default, those of a client of mean size."""

    settings: Settings

    @classmethod
    def clean_samples(cls, settings: Settings) -> int:
        """Ask for the root set."""
        return settings.samples

    def aggregate(self, round: Round) -> Verdict:
        """Rescale every update to the root's norm. The score is minus the cosine with the root."""
        together = replace(round, uploads=[*round.uploads, self._train_root(round)])
        similarity, factors = trust_factors(together.geometry.gram)
        decisions = decide(-similarity, similarity > 0, "no agreement with the server's update")
        return Verdict(round.combine(factors, similarity.clamp(min=0)), decisions)

    def _train_root(self, round: Round) -> Weights:
        setup, recipe = self.setup, self.setup.recipe(round.number)
        assert setup.clean_data is not None
        usual = recipe.epochs * recipe.steps(setup.samples_per_client)
        data = _Repeated(setup.clean_data, self.settings.steps or usual)
        setup.model.load_state_dict(round.previous)
        recipe = replace(recipe, epochs=1, drop_last=False)
        fit(
            LocalRound(round.number, -1, setup.model, round.previous, data, recipe, round.generator)
        )
        return to_device(snapshot(setup.model), round.device)
