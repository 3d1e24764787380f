"""``register()``: our attacks and defenses inside a user's existing FedML script.

The script keeps its own data, model and honest training. Attackers, screening, the defense,
testing and the run folder are ours.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import torch
from fedml import FedMLRunner
from fedml.core import FedMLDefender
from fedml.ml.trainer.trainer_creator import create_model_trainer
from safetensors.torch import load_file

from fedml_filterfl.adapter.patches import go_offline
from fedml_filterfl.adapter.plugins import Aggregator, Trainer
from fedml_filterfl.adapter.script_data import script_task
from fedml_filterfl.adapter.security import take_slots
from fedml_filterfl.adapter.standalone import run_standalone
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import DEFENSES
from fedml_filterfl.learning.training import LocalRound
from fedml_filterfl.models.weights import renamed
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.runs.folder import check_vacant
from fedml_filterfl.runs.terminal import show_results
from fedml_filterfl.settings import Settings, fedml_keys
from fedml_filterfl.settings.backend import CommArgs
from fedml_filterfl.settings.config import Config, check_config
from fedml_filterfl.settings.data import DataArgs, ModelArgs
from fedml_filterfl.settings.defense import AMBIGUOUS_KEYS, FEDML_KEYS
from fedml_filterfl.settings.keys import known_keys
from fedml_filterfl.settings.optimizers import OptimizerArgs

SWITCHES = frozenset({"enable_attack", "enable_defense"})
SCRIPT_KEYS = {
    "defaults",
    "client_optimizer",
    "drop_last",
    "batch_order",
    *OptimizerArgs.model_fields,
    *CommArgs.model_fields,
    *DataArgs.model_fields,
    *ModelArgs.model_fields,
    *AMBIGUOUS_KEYS,
}
"""The script acts on these itself, so their values need not be names of ours."""


@functools.cache
def register() -> None:
    """Make our ``attack_type`` and ``defense_type`` names work in a FedML script.

    Call it before ``fedml.init()``: it also turns off FedML's start-up call to its cloud.
    A config that mentions no attack, defense or ``run_dir`` runs on stock FedML.
    """
    go_offline()
    take_slots()
    stock_init = FedMLRunner.__init__

    @functools.wraps(stock_init)
    def init(
        self: Any,
        args: Any,
        device: Any,
        dataset: Any,
        model: Any,
        client_trainer: Any = None,
        server_aggregator: Any = None,
        algorithm_flow: Any = None,
    ) -> None:
        parts = (args, device, dataset, model, client_trainer, server_aggregator)
        ours = isinstance(client_trainer, Trainer) or isinstance(server_aggregator, Aggregator)
        if not (ours or FedMLDefender.get_instance().server) and _is_wanted(vars(args)):
            if algorithm_flow or (args.training_type, args.backend) != ("simulation", "sp"):
                raise InputError(
                    "register() serves FedML's standalone engine (training_type: simulation, "
                    "backend: sp) with no algorithm_flow. For other backends, register your data "
                    "set and model as plugins and use 'fedml run'."
                )
            algorithm_flow = ScriptRun(*parts)
        stock_init(self, *parts, algorithm_flow)

    FedMLRunner.__init__ = init


class ScriptRun:
    """What ``FedMLRunner.run`` runs. Afterwards the script's model holds the final weights."""

    def __init__(
        self, args: Any, device: Any, dataset: Any, model: Any, trainer: Any, aggregator: Any
    ) -> None:
        config = _script_config(vars(args))
        check_vacant(config.settings.run_dir)
        if names := [name for name in config.defenses if DEFENSES[name].role == "trains"]:
            raise InputError(f"'{names[0]}' changes local training, which here is the script's own")
        self._args, self._model, self._aggregator = args, model, aggregator
        self._loaders, self._sizes, self._tests = dataset[5], dataset[4], dataset[6]
        task = script_task(dataset, model, torch.device(device), config.settings)
        self._experiment = Experiment.build(config, task)
        self._trainer = trainer or create_model_trainer(model, args)

    def run(self) -> None:
        """Run every round."""
        folder = run_standalone(self._experiment, self._args, self._train, self._aggregator)
        final = load_file(folder.path / "model.safetensors")
        self._model.load_state_dict(renamed(final, self._model.state_dict()))
        show_results([folder])

    def _train(self, local: LocalRound) -> None:
        trainer, args, device = self._trainer, self._args, self._experiment.task.device
        loader = self._loaders[local.client]
        args.round_idx = local.round - 1
        trainer.set_id(local.client)
        trainer.update_dataset(loader, self._tests.get(local.client), self._sizes[local.client])
        received = renamed(local.received, self._model.state_dict())
        trainer.set_model_params({name: t.clone() for name, t in received.items()})
        trainer.on_before_local_training(loader, device, args)
        trainer.train(loader, device, args)
        trainer.on_after_local_training(loader, device, args)
        local.model.load_state_dict(renamed(trainer.get_model_params(), local.received))


def _is_wanted(values: Mapping[str, Any]) -> bool:
    named = any(values.get(key) for key in ("attack_type", "defense_type", "run_dir"))
    return named or bool(fedml_keys.switched_on(values, SWITCHES))


def _script_config(values: Mapping[str, Any]) -> Config:
    """Check the keys that are ours, or nearly ours. Any others are the script's business."""
    asked = fedml_keys.switched_on(values, frozenset({"record_uploads", "feature_skew"}))
    asked += ["a range of epochs"] * isinstance(values.get("epochs"), list)
    if str(algorithm := values.get("federated_optimizer", "FedAvg")).lower() != "fedavg":
        asked.append(f"federated_optimizer {algorithm}, in place of FedAvg,")
    if asked:
        raise InputError(
            f"{asked[0]} cannot work with a script's own data and training. Register your data "
            "set and model as plugins, and use 'fedml run'."
        )
    known = known_keys()
    algorithms = {key for key in known if key not in Settings.model_fields}
    guarded = algorithms | SWITCHES | {k for k in known if k.startswith(("attack_", "defense_"))}
    defenses = {name.strip() for name in str(values.get("defense_type")).lower().split(",")}
    taken = {"initial_model", "partition_alpha"}
    taken |= {key for key in AMBIGUOUS_KEYS if FEDML_KEYS[key].keys() & defenses}
    ours = {
        key: value
        for key, value in values.items()
        if key not in SCRIPT_KEYS - taken
        and (
            key in known | fedml_keys.UNSUPPORTED_SWITCHES
            or key.startswith(("attack_", "defense_", "filterfl_"))
            or get_close_matches(key, guarded, cutoff=0.9)
        )
    }
    # FedML weights by sample count and keeps one learning rate.
    config = check_config({"client_weighting": "samples", "lr_decay": 1} | ours)
    # The prefix keeps 'filterfl run' from repeating this run on data and a model of its own.
    names = {key: f"script:{values.get(key, 'own')}" for key in ("dataset", "model")}
    if values.get("partition_method") == "homo":
        names["partition_method"] = "homo"
    if str(values.get("client_optimizer")).lower() == "adam":
        names["client_optimizer"] = "adam"
    return replace(config.updated(**names), notices=())
