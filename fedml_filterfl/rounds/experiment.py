"""Putting a run together from its config. Any bad input is found before a folder is made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from fedml_filterfl.attacks.adversary.coalition import Adversary
from fedml_filterfl.core.devices import defense_device, keep_freed_memory, make_current
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.defenses.base import Defense
from fedml_filterfl.defenses.common.build import build_defense
from fedml_filterfl.learning.task import Task, load_task
from fedml_filterfl.learning.training import LocalRound, epochs_of, fit
from fedml_filterfl.rounds.client import Assignment, Worker
from fedml_filterfl.rounds.privacy_check import check_privacy
from fedml_filterfl.rounds.server import Server
from fedml_filterfl.runs import extension
from fedml_filterfl.runs.checkpoint import Checkpoints
from fedml_filterfl.runs.folder import RunFolder, check_vacant, claim_folder
from fedml_filterfl.runs.identity import Identity
from fedml_filterfl.runs.inputs import Identifier, fingerprint
from fedml_filterfl.runs.recorder import Recorder
from fedml_filterfl.runs.recording import Recording, check_room
from fedml_filterfl.runs.resume import check_resumable
from fedml_filterfl.settings.config import Config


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
        task = load_task(config.settings)
        experiment = cls.build(Identifier().with_clients(config, task), task)
        return replace(experiment, from_config=True, resume=resume)

    @classmethod
    def build(cls, config: Config, task: Task) -> Experiment:
        """Build the defense and the attack for ``task``."""
        keep_freed_memory()
        make_current(task.device)
        check_privacy(config, task)
        defense = build_defense(
            config, task, defense_device(config.settings.defense_device, config.settings.gpu_id)
        )
        adversary = Adversary(config, task) if config.settings.enable_attack else None
        return cls(config, task, defense, adversary)

    @cached_property
    def identity(self) -> Identity:
        """What makes another run the same as this one."""
        return Identifier()(self.config, self.task)

    @property
    def devices(self) -> dict[str, str]:
        """Where the clients train, and where the defense runs."""
        return {"training": str(self.task.device), "defense": str(self.defense.setup.device)}

    def workload(self, assignment: Assignment) -> int:
        """Estimate how many images a local round passes through the model."""
        settings = self.config.settings
        epochs = settings.epochs if assignment.coalition is None else settings.attack_epochs
        epochs = epochs_of(assignment.client, epochs, settings.random_seed)
        return 0 if assignment.dropped else epochs * len(self.task.clients[assignment.client])

    def worker(self, train_honestly: Callable[[LocalRound], None] = fit) -> Worker:
        """Return something that plays clients."""
        return Worker(self.config.settings, self.task, self.defense, train_honestly)

    @contextmanager
    def serve(self) -> Iterator[tuple[Server, RunFolder]]:
        """Claim the run folder and yield the server. A clean exit completes the folder."""
        config = self.config
        room = check_room(config.settings, self.task) if config.settings.record_uploads else None
        with claim_folder(config) as home:
            identity = self.identity
            if self.resume and home.started:
                extension.adopt(home)
                check_resumable(config, identity, home)
            else:
                check_vacant(home.path)
            folder = extension.workplace(home, config.settings.comm_round)
            if folder.started:
                identity = folder.identity().continued_as(identity)
            checkpoints = Checkpoints(folder, fingerprint(identity, self.task))
            resumed = checkpoints.load()
            recording = Recording(home)
            if room and resumed and recording.first_missing(resumed.facts["round"]):
                raise InputError(f"{home.path} has rounds that were not recorded; record a new run")
            with Recorder(config, identity, folder, self.devices, checkpoints, resumed) as recorder:
                if room:
                    recorder.say(room)
                    recorder.record_uploads(recording)
                server = Server(config.settings, self.task, self.defense, self.adversary, recorder)
                malicious = self.adversary.malicious if self.adversary else ()
                recorder.describe_clients(self.task.label_counts, malicious)
                if resumed:
                    server.restore(resumed)
                try:
                    yield server, home
                    server.finish()
                    extension.adopt(home)
                except BaseException:
                    if self.from_config:
                        recorder.say(f"Stopped in round {server.round}. {home.advice()}")
                    raise
