"""FilterFL without being told the attacker's target.

Paper: "FilterFL: Knowledge Filtering-based Data-Free Backdoor Defense for Federated Learning".

The paper's three steps and both CGANs stay. Algorithm 1's confidence test cannot tell a backdoor
from an honest client's skewed labels, so triggers are found and judged by the *new response* of
``probe.py``, sharpened against each upload, and remembered. docs/filterfl.md lists each departure.
"""

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from fedml_filterfl.component import Options
from fedml_filterfl.defenses import cgan
from fedml_filterfl.defenses.base import Decision, Defense, Network, Round, Setup, Verdict
from fedml_filterfl.defenses.probe import Probe, objective, picture, project, sharpen
from fedml_filterfl.errors import InputError
from fedml_filterfl.models.base import denormalise
from fedml_filterfl.registry import register_defense
from fedml_filterfl.settings.types import Fraction
from fedml_filterfl.updates import State, to_device, weighted_mean


def score_triggers(responses: Tensor, classes: Tensor, quantile: float) -> Tensor:
    """Return each upload's score for each trigger, from E shaped (uploads, triggers, classes).

    The score is the push towards the trigger's class, in units of a typical upload's whole new
    response. A real trigger is dormant in honest models, so only its owners score high.
    """
    # Between two uploads, interpolating would let an attacker set its own reference.
    interpolation = "linear" if len(responses) > 2 else "lower"
    reference = responses.norm(dim=2).nanquantile(quantile, dim=0, interpolation=interpolation)
    return responses[:, torch.arange(len(classes)), classes] / (reference + 0.02)


@register_defense("filterfl")
class FilterFL(Defense):
    """Recovers triggers from the uploads alone, and excludes the uploads that answer them."""

    role = "filters"

    class Settings(Options):
        threshold: PositiveFloat = 5.0
        """Exclude an upload whose best score is above this."""
        quantile: Fraction = 0.4
        """The quantile of the uploads' responses that a score is measured against."""
        e1: NonNegativeInt = 12
        """Training steps of CGAN-1."""
        e2: NonNegativeInt = 15
        """Training steps of CGAN-2."""
        gamma1: Fraction = 0.75
        """γ₁ of the paper's Equation 2."""
        generator_rate: PositiveFloat = 3e-3
        """Adam's learning rate for both generators."""
        radius: PositiveFloat = 3.0
        """Largest L2 norm of a trigger, with pixels in [0, 1]."""
        penalty: NonNegativeFloat = 0.5
        """Weight of the demand that a trigger leave the previous model alone."""
        sharpen_classes: PositiveInt = 2
        """Classes whose triggers are sharpened against each upload."""
        sharpen_steps: NonNegativeInt = 8
        """Ascent steps of that sharpening."""
        samples: PositiveInt = 10
        """Most generated samples that a trigger is tried on, so that cost is linear in classes."""
        memory: NonNegativeInt = 12
        """Triggers kept for later rounds."""

    settings: Settings
    evidence: Tensor
    """For each upload of the last round, the trigger that it scored highest on."""

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        if setup.clients_per_round < 2:
            raise InputError("filterfl compares uploads, so client_num_per_round must be 2 or more")
        self.load_state_dict(
            {
                "triggers": torch.empty(0, *setup.shape),
                "classes": torch.empty(0, dtype=torch.long),
                "priority": torch.empty(0),
            }
        )

    def state_dict(self) -> State:
        """Return the remembered triggers."""
        return dict(self._memory)

    def load_state_dict(self, state: State) -> None:
        """Restore the remembered triggers."""
        self._memory = to_device(state, self.setup.device)

    def aggregate(self, round: Round) -> Verdict:
        """Extract knowledge, filter triggers from it, and exclude the uploads that answer one."""
        settings, setup = self.settings, self.setup
        previous = setup.network(round.previous)
        mean_upload = setup.network(weighted_mean(round.uploads, [1] * len(round.uploads)))
        samples = self._extract_knowledge(previous, mean_upload, round.generator)

        chosen = samples[
            torch.randperm(len(samples), generator=round.generator)[: settings.samples]
        ]
        chunk = cgan.classes_per_pass(setup, len(chosen))
        old, mean, *uploads = (
            Probe(network, chosen, chunk)
            for network in (previous, mean_upload, *map(setup.network, round.uploads))
        )
        triggers, classes = self._filter_triggers(old, mean, uploads, round.generator)

        triggers = torch.cat([self._memory["triggers"], triggers])
        classes = torch.cat([self._memory["classes"], classes])
        scores = score_triggers(_new_responses(old, uploads, triggers), classes, settings.quantile)
        self._remember(triggers, classes, scores.nan_to_num(0, 0, 0).amax(0))
        self.evidence = triggers[scores.argmax(1)]
        decisions = [self._decide(row, classes.cpu()) for row in scores.cpu()]
        if len(decisions) == 1:
            decisions = [Decision(None, True, reason="no other upload to compare it with")]

        pictures = {"Generated samples": (samples, torch.arange(setup.classes))}
        if len(kept := self._memory["triggers"]):
            pictures["Recovered triggers"] = (picture(kept), self._memory["classes"])
        return Verdict(round.average(decisions), decisions, pictures)

    def _extract_knowledge(
        self, previous: Network, mean_upload: Network, generator: torch.Generator
    ) -> Tensor:
        """Step 1: one sample for each class, from CGAN-1 and Equation 2."""
        settings, model = self.settings, self.setup.model
        loss = cgan.knowledge_objective(previous, mean_upload, settings.gamma1)
        outputs = cgan.generate(
            self.setup,
            lambda outputs, classes: loss(denormalise(model, outputs), classes),
            generator,
            steps=settings.e1,
            rate=settings.generator_rate,
        )
        return denormalise(model, outputs).clamp(0, 1)

    def _filter_triggers(
        self, old: Probe, mean: Probe, uploads: list[Probe], generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Step 2: CGAN-2 gives a trigger for each class; return one sharpened for each upload."""
        settings = self.settings

        def loss(outputs: Tensor, classes: Tensor) -> Tensor:
            triggers = project(outputs, settings.radius)
            # Averaging has diluted one attacker's response by the number of uploads.
            return -objective(
                mean(triggers), old(triggers), classes, settings.penalty, len(uploads)
            )

        outputs = cgan.generate(
            self.setup,
            loss,
            generator,
            steps=settings.e2,
            rate=settings.generator_rate,
            images_per_class=min(settings.samples, self.setup.classes),
        )
        starts = project(outputs, settings.radius)
        pushes = _new_responses(old, uploads, starts).diagonal(dim1=1, dim2=2)
        candidates = pushes.topk(min(settings.sharpen_classes, len(starts))).indices
        found = []
        for upload, classes in zip(uploads, candidates, strict=True):
            triggers, values = sharpen(
                upload,
                old,
                starts[classes],
                classes,
                steps=settings.sharpen_steps,
                radius=settings.radius,
                penalty=settings.penalty,
            )
            found.append((triggers[values.argmax()], classes[values.argmax()]))
        return torch.stack([t for t, _ in found]), torch.stack([c for _, c in found])

    def _decide(self, scores: Tensor, classes: Tensor) -> Decision:
        """Step 3, for one upload."""
        if not scores.isfinite().all():
            return Decision(None, True, reason="its outputs are not finite")
        score, suspect = float(scores.max()), int(classes[scores.argmax()])
        excluded = score > self.settings.threshold
        return Decision(score, excluded, suspect, "answers a recovered trigger" if excluded else "")

    def _remember(self, triggers: Tensor, classes: Tensor, best_scores: Tensor) -> None:
        """Keep the triggers with the best recent scores over the threshold. Old ones come first."""
        priority = best_scores.where(best_scores > self.settings.threshold, 0)
        faded = 0.97 * self._memory["priority"]
        priority[: len(faded)] = priority[: len(faded)].maximum(faded)
        kept = priority.argsort(descending=True, stable=True)[: self.settings.memory]
        kept = kept[priority[kept] > 0]
        self._memory = {
            "triggers": triggers[kept],
            "classes": classes[kept],
            "priority": priority[kept],
        }


@torch.no_grad()
def _new_responses(old: Probe, uploads: list[Probe], triggers: Tensor) -> Tensor:
    """Return E, shaped (uploads, triggers, classes)."""
    return torch.stack([upload(triggers).mean(1) for upload in uploads]) - old(triggers).mean(1)
