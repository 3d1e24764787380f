"""The ASR that an optimised trigger reaches with no backdoor at all.

A trigger that is fitted to a model is also an adversarial example for it. Trying the attack's
own trigger on some other clean model would understate that, as it was not fitted to that model.
So a twin of the trigger is searched, in the same rounds with the same data and budget, against a
control model that never receives a poisoned update.

The control is the global model until the first attack. From then on it takes one honest local round
a round, on an even mix of the round's clients' clean data: as many steps as a round of FedAvg
makes, for the cost of one more client. Under FedOpt it has a server optimiser of its own.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from torch import nn

from fedml_filterfl.attacks.adversary.targets import Triggers
from fedml_filterfl.attacks.common.pool import Pool
from fedml_filterfl.core import seeds
from fedml_filterfl.core.updates import Layout, State, Weights, nest, snapshot, to_device, unnest
from fedml_filterfl.learning.server_optimizer import ServerOptimizer
from fedml_filterfl.learning.task import Task
from fedml_filterfl.learning.training import LocalRound, fit
from fedml_filterfl.settings import Settings


class Control:
    """A clean model and the twin triggers. It only measures: the run does not depend on it."""

    def __init__(self, triggers: Triggers, task: Task, settings: Settings) -> None:
        self.triggers, self._task, self._seed = triggers, task, settings.random_seed
        self._optimizer = ServerOptimizer(settings, Layout.of(task.model))
        self._model = copy.deepcopy(task.model)
        self._weights: Weights = {}

    def redirect(self, local: LocalRound) -> LocalRound:
        """Return ``local`` with the control in place of the global model."""
        self._weights = self._weights or dict(local.received)
        self._model.load_state_dict(self._weights)
        return replace(local, model=self._model, received=self._weights)

    def advance(self, clients: Sequence[int], begin: Callable[[int], LocalRound]) -> None:
        """Train the control for one round, once it has parted from the global model."""
        if not self._weights:
            return
        local = self.redirect(begin(clients[0]))
        members, size = [self._task.clients[client] for client in clients], local.recipe.batch_size
        # Whole batches only: averaging damps the noise of a short last one, but nothing would here.
        count = size * math.ceil(fmean(map(len, members)) / size)
        generator = seeds.generator(self._seed, "control", local.round)
        fit(replace(local, data=Pool(members, count), generator=generator))
        self._weights = self._optimizer.step(self._weights, snapshot(self._model))

    def model(self, global_model: nn.Module) -> nn.Module:
        """Return the control model."""
        if not self._weights:
            return global_model
        self._model.load_state_dict(self._weights)
        return self._model

    def state_dict(self) -> State:
        """Return the control model and the twin triggers."""
        state = nest("model", self._weights) | nest("optimizer", self._optimizer.state_dict())
        return state | nest("trigger", self.triggers.state_dict())

    def load_state_dict(self, state: State) -> None:
        """Restore the control model and the twin triggers."""
        self._weights = to_device(unnest("model", state), self._task.device)
        self._optimizer.load_state_dict(unnest("optimizer", state))
        self.triggers.load_state_dict(unnest("trigger", state))
