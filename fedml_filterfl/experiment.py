"""Putting a run together from its config. Any bad input is found before a folder is made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fedml_filterfl.attacks.adversary import Adversary
from fedml_filterfl.client import Worker
from fedml_filterfl.defenses.base import Defense
from fedml_filterfl.defenses.build import build_defense
from fedml_filterfl.hardware import defense_device, keep_freed_memory
from fedml_filterfl.runs.folder import RunFolder, claim_folder
from fedml_filterfl.runs.recorder import Recorder
from fedml_filterfl.server import Server
from fedml_filterfl.settings.config import Config
from fedml_filterfl.task import Task
from fedml_filterfl.training import Turn, fit


@dataclass(frozen=True)
class Experiment:
    """The parts of a run that every process builds alike."""

    config: Config
    task: Task
    defense: Defense
    adversary: Adversary | None

    @classmethod
    def build(cls, config: Config, task: Task) -> "Experiment":
        """Build the defense and the attack for ``task``."""
        keep_freed_memory()
        defense = build_defense(config, task, defense_device(config.settings))
        adversary = Adversary(config, task) if config.settings.enable_attack else None
        return cls(config, task, defense, adversary)

    def worker(self, train_honestly: Callable[[Turn], None] = fit) -> Worker:
        """Return something that plays clients."""
        return Worker(self.config.settings, self.task, self.defense, train_honestly)

    @contextmanager
    def serve(self) -> Iterator[tuple[Server, RunFolder]]:
        """Claim the run folder and yield the server. A clean exit completes the folder."""
        devices = {"training": str(self.task.device), "defense": str(self.defense.setup.device)}
        with (
            claim_folder(self.config) as folder,
            Recorder(self.config, folder, devices) as recorder,
        ):
            server = Server(self.config.settings, self.task, self.defense, self.adversary, recorder)
            yield server, folder
            server.finish()
