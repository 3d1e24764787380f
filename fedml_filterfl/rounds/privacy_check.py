"""Refusing, before training, what local differential privacy cannot cover."""

import copy

import torch
from torch import nn

from fedml_filterfl.attacks.base import TrainingRule
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import ATTACKS, DEFENSES
from fedml_filterfl.defenses.base import Defense
from fedml_filterfl.learning.privacy import ClippedSum
from fedml_filterfl.learning.task import Task
from fedml_filterfl.settings.config import Config


def check_privacy(config: Config, task: Task) -> None:
    """Refuse, before training, whatever would void the guarantee or leave an attack undone."""
    settings = config.settings
    if settings.ldp_epsilon is None:
        return
    problems = [
        f"the defense '{name}' trains on clients' data in its own way, outside LDP's guarantee"
        for name in config.defenses
        if DEFENSES[name].train_client is not Defense.train_client
    ]
    if settings.ldp_clients == "all":
        problems += [
            f"the attack '{name}' has its own training rule, which the private step would "
            "replace; use ldp_clients: honest"
            for name in config.attacks
            if getattr(ATTACKS[name], "train", TrainingRule.train) is not TrainingRule.train
        ]
    if fault := _model_fault(task):
        problems.append(f"LDP cannot train the model '{settings.model}': {fault}")
    if problems:
        raise InputError(*problems)


def _model_fault(task: Task) -> str | None:
    model = copy.deepcopy(task.model).train()
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        return "BatchNorm mixes records and uploads their statistics; set model_norm: group"
    images = torch.zeros(2, *task.shape, device=task.device)
    try:
        ClippedSum(model, 1).add(images, torch.zeros(2, dtype=torch.long, device=task.device))
    except (RuntimeError, ValueError) as error:
        return f"it gives no gradient for a single record ({error})"
    return None
