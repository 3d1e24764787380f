"""FedREDefense (Xie, Fang and Gong, 2024), after the official code in xyq7/FedREDefense.

An honest update can be re-created by a few SGD steps on a tiny learned data set; a crafted one
cannot. The defaults are the official ones for Fashion-MNIST. For CIFAR-10 they are: image_rate 0.1,
label_rate 0.05, step 0.05, step_rate 5e-5, first_iterations 500, iterations 1500.

The official model has no BatchNorm; here the steps use batch statistics and throw the buffers away.
Banned clients are still sampled, so that all defenses see the same clients, but are not read.
"""

import math

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.func import functional_call

from fedml_filterfl.component import Options
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict
from fedml_filterfl.models.base import denormalise
from fedml_filterfl.registry import register_defense
from fedml_filterfl.updates import State, Weights, nest, to_device, unnest

INNER_STEPS = 5
LEARNED = ("images", "labels", "step")


def replay(model: nn.Module, start: Weights, data: State) -> Weights:
    """Return the parameters after differentiable SGD steps on normalised, soft-labelled images."""
    parameters = {
        name: start[name].detach().requires_grad_() for name, _ in model.named_parameters()
    }
    pixels, targets = denormalise(model, data["images"]), data["labels"].softmax(1)
    for _ in range(INNER_STEPS):
        logits = functional_call(model.train(), parameters, pixels)[:, : targets.shape[1]]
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
        image_rate: PositiveFloat = 0.5
        """Learning rate of the synthetic images."""
        label_rate: PositiveFloat = 0.2
        """Learning rate of their label logits."""
        step: PositiveFloat = 0.1
        """First size of the replayed SGD steps."""
        step_rate: PositiveFloat = 5e-6
        """Learning rate of that size."""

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
        """Report a reduced budget."""
        return self.reduced_budget("fedredefense", "first_iterations", "iterations")

    def aggregate(self, round: Round) -> Verdict:
        """Average the uploads that can be reconstructed. The score is the last error."""
        setup = self.setup
        start = to_device(round.previous, setup.device)
        fresh = {
            "images": torch.randn(setup.classes, *setup.shape, generator=round.generator),
            "labels": torch.zeros(setup.classes, setup.classes),
            "step": torch.tensor(self.settings.step),
        }
        decisions = [
            self._judge(client, start, upload, fresh)
            for client, upload in zip(round.clients, round.uploads, strict=True)
        ]
        return Verdict(round.average(decisions), decisions)

    def _judge(self, client: int, start: Weights, upload: Weights, fresh: State) -> Decision:
        settings, known = self.settings, unnest(str(client), self._state)
        if "banned" in known:
            return Decision(None, True, reason="banned earlier")
        iterations = settings.iterations if known else settings.first_iterations
        error, data = self._reconstruct(start, upload, known or fresh, iterations)
        if error <= settings.threshold:
            self._state |= nest(str(client), data)
            return Decision(error)
        self._state[f"{client}/banned"] = torch.tensor(error)
        return Decision(error if math.isfinite(error) else None, True, reason="not reconstructed")

    @torch.enable_grad()
    def _reconstruct(
        self, start: Weights, upload: Weights, data: State, iterations: int
    ) -> tuple[float, State]:
        """Learn data whose replay leads from ``start`` to ``upload``; return the error and it."""
        settings, model, device = self.settings, self.setup.model, self.setup.device
        upload = to_device(upload, device)
        distance = squared_distance({n: start[n] for n, _ in model.named_parameters()}, upload)
        if distance < 2e-9:  # a zero update, which a step size of 0 reconstructs
            return 0.0, data
        data = {name: data[name].to(device, copy=True).requires_grad_() for name in LEARNED}
        rates = settings.image_rate, settings.label_rate, settings.step_rate
        groups = [{"params": [data[n]], "lr": r} for n, r in zip(LEARNED, rates, strict=True)]
        optimizer = torch.optim.SGD(groups, momentum=0.5)
        for _ in range(iterations):
            error = squared_distance(replay(model, start, data), upload) / distance
            if not settings.threshold < (value := float(error.detach())) < math.inf:
                break
            optimizer.zero_grad()
            error.backward(inputs=list(data.values()))
            optimizer.step()
        return value, {name: tensor.detach().cpu() for name, tensor in data.items()}
