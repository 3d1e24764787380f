"""Building the defense that a config names."""

import copy
from dataclasses import replace

import torch

from fedml_filterfl import seeds
from fedml_filterfl.component import Options
from fedml_filterfl.defenses.base import Defense, FedAvg, Setup
from fedml_filterfl.registry import DEFENSES
from fedml_filterfl.settings.config import Config
from fedml_filterfl.task import Task
from fedml_filterfl.training import Recipe


def build_defense(config: Config, task: Task, device: torch.device) -> Defense:
    """Return the configured defense, or plain averaging, with its networks on ``device``."""
    settings = config.settings
    # The recipe closes over plain numbers: the settings hold the attacker's target.
    first, decay = Recipe.honest(settings, 1), settings.lr_decay
    setup = Setup(
        copy.deepcopy(task.model).to(device),
        task.shape,
        task.classes,
        device,
        settings.client_num_per_round,
        lambda round: replace(first, learning_rate=first.learning_rate * decay ** (round - 1)),
    )
    if not config.defenses:
        return FedAvg(Options(), setup)
    [(name, options)] = config.defenses.items()
    with seeds.global_randomness(seeds.generator(settings.random_seed, "defense setup")):
        return DEFENSES[name](options, setup)
