"""Building the defense that a config names."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch

from fedml_filterfl.core import seeds
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import DEFENSES
from fedml_filterfl.data.base import ClientData, Share
from fedml_filterfl.defenses.base import Defense, FedAvg, Setup
from fedml_filterfl.defenses.chain import Chain
from fedml_filterfl.learning.task import Task
from fedml_filterfl.learning.training import Recipe
from fedml_filterfl.settings.config import Config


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
        samples_per_client=round(sum(map(len, task.clients)) / len(task.clients)),
    )
    links: dict[str, Defense] = {}
    for name, options in config.defenses.items():
        defense = DEFENSES[name]
        own = setup if not links else replace(setup, model=copy.deepcopy(setup.model))
        if count := defense.clean_samples(options):
            generator = seeds.generator(settings.random_seed, "clean data")
            own = replace(own, clean_data=_draw_clean_data(task.clients, count, generator, device))
        if defense.needs_target:
            own = replace(own, targets=_checked_targets(name, settings.attack_target, task.classes))
        with seeds.global_randomness(seeds.generator(settings.random_seed, "defense setup")):
            links[name] = defense(options, own)
    if len(links) > 1:
        return Chain(links, setup)
    return links.popitem()[1] if links else FedAvg(Options(), setup)


def _checked_targets(name: str, targets: tuple[int, ...], classes: int) -> tuple[int, ...]:
    """Refuse a class that there is not. With no backdoor attack, nothing else checks it."""
    if max(targets) >= classes:
        raise InputError(
            f"'{name}' examines attack_target, which is {max(targets)}, "
            f"but the classes are 0 to {classes - 1}"
        )
    return targets


def _draw_clean_data(
    clients: Sequence[ClientData], count: int, generator: torch.Generator, device: torch.device
) -> ClientData:
    """Copy a uniform sample of all training images. Attackers poison theirs only as they train."""
    sizes = [len(client) for client in clients]
    if count > sum(sizes):
        raise InputError(f"the defense asks for {count} clean images, of {sum(sizes)} in all")
    drawn = torch.randperm(sum(sizes), generator=generator) < count
    picks = [
        [tensor[mask].to(device) for tensor in client.tensors()]
        for client, mask in zip(clients, drawn.split(sizes), strict=True)
        if mask.any()
    ]
    images, labels = map(torch.cat, zip(*picks, strict=True))
    return Share(images, labels, torch.arange(count), getattr(clients[0], "augment", None))
