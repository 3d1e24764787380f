"""Putting a run together from its config. Any bad input is found before a folder is made."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from fedml_filterfl.attacks.adversary import Adversary
from fedml_filterfl.client import Worker
from fedml_filterfl.defenses.base import Defense
from fedml_filterfl.defenses.build import build_defense
from fedml_filterfl.hardware import defense_device, keep_freed_memory, make_current
from fedml_filterfl.privacy import check_privacy
from fedml_filterfl.runs.checkpoint import Checkpoints
from fedml_filterfl.runs.folder import RunFolder, check_vacant, claim_folder
from fedml_filterfl.runs.recorder import Recorder
from fedml_filterfl.runs.resume import check_resumable
from fedml_filterfl.server import Server
from fedml_filterfl.settings.config import Config
from fedml_filterfl.task import Task, load_task
from fedml_filterfl.training import Turn, fit


@dataclass(frozen=True)
class Experiment:
    """The parts of a run that every process builds alike."""

    config: Config
    task: Task
    defense: Defense
    adversary: Adversary | None
    from_config: bool = False
    """Whether the config alone rebuilds the task. That of a user's own script does not."""
    resume: bool = False

    @classmethod
    def load(cls, config: Config, resume: bool = False) -> Experiment:
        """Build everything from the config. With ``resume``, go on with the run in ``run_dir``."""
        experiment = cls.build(config, load_task(config.settings))
        return replace(experiment, from_config=True, resume=resume)

    @classmethod
    def build(cls, config: Config, task: Task) -> Experiment:
        """Build the defense and the attack for ``task``."""
        keep_freed_memory()
        make_current(task.device)
        check_privacy(config, task)
        defense = build_defense(config, task, defense_device(config.settings))
        adversary = Adversary(config, task) if config.settings.enable_attack else None
        return cls(config, task, defense, adversary)

    @cached_property
    def data_fingerprint(self) -> str:
        """A digest of the test set and of each client's size, to tell other data from this."""
        digest = hashlib.sha256(str([len(data) for data in self.task.clients]).encode())
        for tensor in (self.task.test_images, self.task.test_labels):
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def worker(self, train_honestly: Callable[[Turn], None] = fit) -> Worker:
        """Return something that plays clients."""
        return Worker(self.config.settings, self.task, self.defense, train_honestly)

    @contextmanager
    def serve(self) -> Iterator[tuple[Server, RunFolder]]:
        """Claim the run folder and yield the server. A clean exit completes the folder."""
        devices = {"training": str(self.task.device), "defense": str(self.defense.setup.device)}
        config = self.config
        with claim_folder(config) as folder:
            if self.resume and folder.started:
                check_resumable(config, folder)
            else:
                check_vacant(folder.path)
            checkpoints = Checkpoints(folder, self.data_fingerprint)
            resumed = checkpoints.load()
            with Recorder(config, folder, devices, checkpoints, resumed) as recorder:
                server = Server(config.settings, self.task, self.defense, self.adversary, recorder)
                malicious = self.adversary.malicious if self.adversary else ()
                recorder.describe_clients(self.task.label_counts, malicious)
                if resumed:
                    server.restore(resumed)
                try:
                    yield server, folder
                    server.finish()
                except BaseException:
                    if self.from_config:
                        recorder.say(f"Stopped in round {server.round}. {folder.advice()}")
                    raise
