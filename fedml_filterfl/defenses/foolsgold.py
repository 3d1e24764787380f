"""FoolsGold (Fung et al., 2020, "The Limitations of Federated Learning in Sybil Settings").

As in the official code for deep networks, a client's history is the sum of its updates to the
output layer's weights. That code has every client in every round; here only the round's clients
are compared. By design it does not catch an attacker who is alone in a round.
"""

import torch
from torch import Tensor

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import State
from fedml_filterfl.defenses.base import Defense, Round, Setup, Verdict, decide
from fedml_filterfl.defenses.common.geometry import cosines, ratio


def learning_rates(histories: Tensor) -> tuple[Tensor, Tensor]:
    """Return each client's highest similarity to another after pardoning, and its rate."""
    similarity = cosines(histories @ histories.T).fill_diagonal_(0)
    highest = similarity.amax(1)
    pardon = ratio(highest[:, None], highest).where(highest[:, None] < highest, 1)
    likeness = (similarity * pardon).amax(1)
    rates = (1 - likeness).where(likeness < 1 - 1e-9, 0)  # rounding must not tell twins apart
    rates = ratio(rates, rates.max()).clamp(max=0.99)
    return likeness, (rates.logit() + 0.5).clamp(0, 1)


@register_defense("foolsgold")
class FoolsGold(Defense):
    """Lowers the weight of clients whose update histories resemble each other."""

    def __init__(self, settings: Options, setup: Setup) -> None:
        super().__init__(settings, setup)
        self._layer, _ = setup.output_layer()
        self._histories: State = {}

    def state_dict(self) -> State:
        """Return the histories by client id."""
        return dict(self._histories)

    def load_state_dict(self, state: State) -> None:
        """Restore the histories."""
        self._histories = {client: history.cpu() for client, history in state.items()}

    def aggregate(self, round: Round) -> Verdict:
        """Scale each update by its rate; the sum is divided by n, not by the rates' sum."""
        start = round.previous[self._layer].double()
        for client, upload in zip(map(str, round.clients), round.uploads, strict=True):
            update = (upload[self._layer] - start).flatten().cpu()
            self._histories[client] = update + self._histories.get(client, 0)
        likeness, rates = learning_rates(
            torch.stack([self._histories[str(c)] for c in round.clients])
        )
        decisions = decide(likeness, rates > 0, "its history resembles another client's")
        return Verdict(round.combine(rates * round.portions()), decisions)
