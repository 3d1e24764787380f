"""FedREDefense (Xie, Fang and Gong, 2024), after the official code in xyq7/FedREDefense.

An honest update can be re-created by a few SGD steps on a tiny learned data set; a crafted one
cannot.

The official search is SGD, at rates tuned for one network and for clients that train one epoch at
rate 0.001. On larger updates it stalls above the threshold and bans honest clients, so the default
is Adam, with replayed steps sized by the round's updates. ``optimizer: sgd`` is the official
search, with its Fashion-MNIST rates. Its CIFAR-10 ones are image_rate 0.1, label_rate 0.05,
step 0.05, step_rate 5e-5, first_iterations 500 and iterations 1500.

The official model has no BatchNorm; here the steps use batch statistics and throw the buffers away.
Banned clients are still sampled, so that all defenses see the same clients, but are not read.
"""

import math
from typing import Annotated, Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import State, Weights, nest, to_device, trainable, unnest
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict
from fedml_filterfl.defenses.common.geometry import median
from fedml_filterfl.models.base import denormalise, stateless
from fedml_filterfl.settings.types import AnyCase

INNER_STEPS, TRIAL_STEP = 5, 0.01
LEARNED = ("images", "labels", "step")


def replay(model: nn.Module, start: Weights, data: State) -> Weights:
    """Return the parameters after differentiable SGD steps on normalised, soft-labelled images."""
    parameters = {name: start[name].detach().requires_grad_() for name in trainable(model)}
    network = stateless(model.train())
    pixels, targets = denormalise(model, data["images"]), data["labels"].softmax(1)
    for _ in range(INNER_STEPS):
        logits = network(parameters, pixels)[:, : targets.shape[1]]
        loss = -(
            targets * logits.log_softmax(1)
        ).mean()  # over classes too, as in the official code
        gradients = torch.autograd.grad(
            loss, list(parameters.values()), create_graph=True, materialize_grads=True
        )
        parameters = {
            name: torch.addcmul(value, gradient, data["step"], value=-1)
            for (name, value), gradient in zip(parameters.items(), gradients, strict=True)
        }
    return parameters


def squared_distance(parameters: Weights, upload: Weights) -> Tensor:
    """Return ‖parameters − upload‖² + 1e-9."""
    parts = [(value - upload[name]).square().sum() for name, value in parameters.items()]
    return torch.stack(parts).sum() + 1e-9


@register_defense("fedredefense")
class FedREDefense(Defense):
    """Bans clients whose updates cannot be reconstructed from a small synthetic data set."""

    class Settings(Options):
        threshold: PositiveFloat = 0.6
        """Ban a client whose relative squared reconstruction error stays above this."""
        first_iterations: PositiveInt = 800
        """Most iterations for a client's first upload."""
        iterations: PositiveInt = 2000
        """Most iterations for a later one, which starts from the client's last result."""
        optimizer: Annotated[Literal["adam", "sgd"], AnyCase] = "adam"
        """The search. `sgd` is the official one, whose rates must suit the model and the recipe."""
        adam_rate: PositiveFloat = 0.3
        """With `adam`: learning rate of the synthetic images and label logits."""
        image_rate: PositiveFloat = 0.5
        """With `sgd`: learning rate of the synthetic images."""
        label_rate: PositiveFloat = 0.2
        """With `sgd`: learning rate of their label logits."""
        step: PositiveFloat = 0.1
        """With `sgd`: first size of the replayed SGD steps."""
        step_rate: PositiveFloat = 5e-6
        """With `sgd`: learning rate of that size."""

    settings: Settings
    role = "filters"

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self._state: State = {}

    def state_dict(self) -> State:
        """Return each client's synthetic data, or the error for which it was banned."""
        return dict(self._state)

    def load_state_dict(self, state: State) -> None:
        """Restore the data and the bans."""
        self._state = dict(state)

    def cautions(self) -> list[str]:
        """Report a reduced budget, and a search other than the official one."""
        cautions = self.reduced_budget("fedredefense", "first_iterations", "iterations")
        if self.settings.optimizer == "adam":
            cautions.append("'fedredefense' searched with Adam; its official code uses tuned SGD.")
        return cautions

    def aggregate(self, round: Round) -> Verdict:
        """Average the uploads that can be reconstructed. The score is the last error."""
        settings, setup = self.settings, self.setup
        start = to_device(round.previous, setup.device)
        fresh = {
            "images": torch.randn(setup.classes, *setup.shape, generator=round.generator),
            "labels": torch.zeros(setup.classes, setup.classes),
            "step": torch.tensor(settings.step),
        }
        usual_norm, decisions = float(median(round.geometry.norms)), []
        for client, upload in zip(map(str, round.clients), round.uploads, strict=True):
            known = unnest(client, self._state)
            if "banned" in known:
                decisions.append(Decision(None, True, reason="banned earlier"))
                continue
            iterations = settings.iterations if known else settings.first_iterations
            error, data = self._reconstruct(start, upload, known or fresh, iterations, usual_norm)
            failed = not error <= settings.threshold
            self._state |= nest(client, {"banned": torch.tensor(error)} if failed else data)
            score = error if math.isfinite(error) else None
            decisions.append(Decision(score, failed, reason="not reconstructed" * failed))
        return Verdict(round.average(decisions), decisions)

    @torch.enable_grad()
    def _reconstruct(
        self, start: Weights, upload: Weights, data: State, iterations: int, usual_norm: float
    ) -> tuple[float, State]:
        """Learn data whose replay leads from ``start`` to ``upload``; return the error and it."""
        model, device = self.setup.model, self.setup.device
        upload = to_device(upload, device)
        distance = squared_distance({n: start[n] for n in trainable(model)}, upload)
        if distance < 2e-9:  # a zero update, which a step size of 0 reconstructs
            return 0.0, data
        data = {name: data[name].to(device, copy=True) for name in LEARNED}
        optimizer = self._prepare_search(start, data, min(float(distance.sqrt()), usual_norm))
        for _ in range(iterations):
            error = squared_distance(replay(model, start, data), upload) / distance
            if not self.settings.threshold < (value := float(error.detach())) < math.inf:
                break
            optimizer.zero_grad()
            error.backward(inputs=[tensor for tensor in data.values() if tensor.requires_grad])
            optimizer.step()
        return value, {name: tensor.detach().cpu() for name, tensor in data.items()}

    def _prepare_search(self, start: Weights, data: State, norm: float) -> torch.optim.Optimizer:
        """Return the optimiser of ``data``. For Adam, fix a step that replays half of ``norm``."""
        settings = self.settings
        if settings.optimizer == "sgd":
            rates = settings.image_rate, settings.label_rate, settings.step_rate
            groups = [
                {"params": [data[name].requires_grad_()], "lr": rate}
                for name, rate in zip(LEARNED, rates, strict=True)
            ]
            return torch.optim.SGD(groups, momentum=0.5)
        trial = replay(self.setup.model, start, data | {"step": data["step"].fill_(TRIAL_STEP)})
        data["step"] = TRIAL_STEP * norm / 2 / squared_distance(trial, start).detach().sqrt()
        learned = [data["images"].requires_grad_(), data["labels"].requires_grad_()]
        return torch.optim.Adam(learned, settings.adam_rate, (0.5, 0.9))
