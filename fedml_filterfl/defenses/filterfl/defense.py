"""FilterFL without being told the attacker's target.

Paper: "FilterFL: Knowledge Filtering-based Data-Free Backdoor Defense for Federated Learning".

The paper's three steps and both CGANs stay. Algorithm 1's confidence test cannot tell a backdoor
from an honest client's skewed labels, and a search finds only triggers that are added to an image.
So Step 3 also reads the updates themselves, and sets its own threshold. The manual has the method.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedml_filterfl.core import seeds
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import State, nest, to_device, unnest
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict
from fedml_filterfl.defenses.filterfl.history import History
from fedml_filterfl.defenses.filterfl.migration import Origin
from fedml_filterfl.defenses.filterfl.model_exclusion import exclude
from fedml_filterfl.defenses.filterfl.probe import picture
from fedml_filterfl.defenses.filterfl.rehearsal import Rehearsal
from fedml_filterfl.defenses.filterfl.responses import CommonTrigger, Responses
from fedml_filterfl.defenses.filterfl.settings import FilterSettings
from fedml_filterfl.defenses.filterfl.sketch import Sketcher
from fedml_filterfl.defenses.filterfl.trigger_filtering import Recovery, recover

ON_TRIAL = "counts little: every upload of the first round answers one trigger"


@register_defense("filterfl")
class FilterFL(Defense):
    """Recovers triggers from the uploads alone, and excludes those that have learned one."""

    role = "filters"
    revision = 2
    Settings = FilterSettings
    Rehearsal = Rehearsal

    settings: FilterSettings
    evidence: Tensor
    """The trigger fitted to each upload of the last round."""

    def __init__(self, settings: FilterSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        if setup.clients_per_round < 2:
            raise InputError("filterfl compares uploads, so client_num_per_round must be 2 or more")
        self._use_seed(0)
        self._history: History | None = None
        self._common: CommonTrigger | None = None
        self._shown: State = {}
        self._origin = Origin()

    def state_dict(self) -> State:
        """Return the recent uploads' sketches, and the triggers that are kept."""
        state = {"seed": torch.tensor(self._seed)} | self._origin.state_dict()
        state |= nest("history", vars(self._history) if self._history else {})
        state |= nest("common", vars(self._common) if self._common else {})
        return state | nest("shown", self._shown)

    def load_state_dict(self, state: State) -> None:
        """Restore them. Nothing of an earlier revision's state serves this one."""
        self._origin, self._shown = Origin.of(state), unnest("shown", state)
        history, common = unnest("history", state), unnest("common", state)
        self._history = History(**history) if history else None
        self._common = CommonTrigger(**to_device(common, self.setup.device)) if common else None
        self._use_seed(int(state.get("seed", 0)))

    def cautions(self) -> list[str]:
        """Report a signal that the model lacks, and a run that two releases have judged."""
        unread = "The model ends in no layer that trains, so 'filterfl' could not test unlearning."
        return [unread] * (self._sketcher.output is None) + self._origin.cautions()

    def aggregate(self, round: Round) -> Verdict:
        """Extract knowledge, filter triggers from it, and exclude the uploads that stand out."""
        found = recover(self.settings, self.setup, round.previous, round.uploads, round.generator)
        self.evidence, self._origin = found.triggers, self._origin.judging(round.number)
        first = not self._seed
        if first:  # attackers should not know what a sketch leaves out
            self._use_seed(seeds.draw_seed(round.generator))
        responses = Responses(self.settings, found, round.generator)
        decisions = self._judge(round, found, responses)
        accepted = torch.tensor([not decision.excluded for decision in decisions])
        # Averaged with few others, one missed upload would plant its backdoor.
        step = float(round.portions()[accepted].sum()) / self.settings.trusted
        if first and self._common is None and responses.unanimous():
            self._history, step = None, min(step, 1) / len(decisions)
            decisions = [replace(d, reason=d.reason or ON_TRIAL) for d in decisions]
        self._show(found, decisions)
        pictures = {"Generated samples": (found.samples, torch.arange(self.setup.classes))}
        if shown := self._shown:
            pictures["Recovered triggers"] = (picture(shown["triggers"]), shown["classes"])
        short = (step * round.portions(accepted)).tolist()
        weights = round.blend(short) if step < 1 else round.average(decisions)
        return Verdict(weights, decisions, pictures)

    @torch.no_grad()
    def _judge(self, round: Round, found: Recovery, responses: Responses) -> list[Decision]:
        settings = self.settings
        multiples, self._common = responses.common(self._common)
        sketches = [self._sketcher(round.previous, upload) for upload in round.uploads]
        new = History(
            torch.full([len(sketches)], round.number),
            torch.tensor(round.clients),
            multiples.cpu(),
            *(torch.stack(field).cpu() for field in zip(*sketches, strict=True)),
        )
        decisions = [Decision(None, True, reason="its outputs are not finite")] * len(new)
        outputs = torch.stack([upload.distance(found.old) for upload in found.uploads]).cpu()
        sound = (outputs + new.directions.sum(1)).isfinite().nonzero()[:, 0]
        if not len(sound):
            return decisions
        self._history = new[sound].after(self._history, settings.history)
        verdicts = exclude(settings, self._history, self._sketcher.widths, len(sound))
        classes = found.classes.where(
            multiples <= settings.majority_ratio, self._common.target if self._common else 0
        ).tolist()
        for place, decision in zip(sound.tolist(), verdicts, strict=True):
            decisions[place] = replace(decision, suspect=classes[place])
        return decisions

    def _show(self, found: Recovery, decisions: Sequence[Decision]) -> None:
        """Keep the triggers of the excluded uploads with the highest scores so far."""
        scores = torch.tensor([(d.excluded and d.score) or 0.0 for d in decisions])
        new = {"triggers": found.triggers.cpu(), "classes": found.classes.cpu(), "scores": scores}
        both = {name: torch.cat([self._shown.get(name, t[:0]), t]) for name, t in new.items()}
        order = both["scores"].argsort(descending=True, stable=True)[: self.settings.samples]
        if len(best := order[both["scores"][order] > 0]):
            self._shown = {name: field[best] for name, field in both.items()}

    def _use_seed(self, seed: int) -> None:
        self._seed, self._sketcher = seed, Sketcher(self.setup, self.settings.width, seed)
