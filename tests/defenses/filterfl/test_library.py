import copy
import json
import os
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file

from fedml_filterfl import Filter, InputError, load_config
from fedml_filterfl.core.updates import snapshot
from fedml_filterfl.learning.task import build_network, load_task
from fedml_filterfl.models.cnn import cnn
from fedml_filterfl.rounds.client import Assignment
from fedml_filterfl.rounds.experiment import Experiment
from tests.support import ROOT, command, first_round, invoke, tiny_experiment


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A global model on digits and six uploads, of which number 2 is backdoored towards 3."""
    values = {"attack_target": 3, "attack_malicious_fraction": 1, "client_num_in_total": 10}
    config = load_config("demo", values | {"using_gpu": False})
    experiment = Experiment.build(config, load_task(config.settings))
    worker, adversary = experiment.worker(), experiment.adversary
    previous = snapshot(experiment.task.model)
    for client in [*range(10), *range(10)]:
        previous = worker.play(Assignment(1, client), previous, None).weights
    turns = [Assignment(1, c, {}, adversary.state_dict() if c == 2 else None) for c in range(6)]
    models = [previous, *(worker.play(local, previous, adversary).weights for local in turns)]
    folder = tmp_path_factory.mktemp("models")
    paths = [folder / f"model {index}.safetensors" for index in range(7)]
    for path, weights in zip(paths, models, strict=True):
        save_file({name: tensor.contiguous() for name, tensor in weights.items()}, path)
    return cnn((1, 28, 28), 10, config.settings), paths


def new_filter(model, **options):
    return Filter(model, (1, 28, 28), mean=0.16, std=0.28, device="cpu", **options)


def test_it_finds_the_attacker_and_averages_the_rest(saved):
    model, paths = saved
    previous, *uploads = map(load_file, paths)
    untouched = copy.deepcopy(uploads)
    with torch.no_grad():
        outcome = new_filter(model)(previous, [*uploads, {}])
    assert outcome.excluded == [False, False, True, False, False, False, True]
    assert outcome.decisions[2].suspect == 3
    assert (outcome.scores[6], outcome.triggers[6]) == (None, None)
    energy = outcome.triggers[2].square()
    assert energy[:, :5, :11].sum() > 4 * (55 / 784) * energy.sum()  # it gathers at the stripe
    honest = torch.stack([u["conv1.weight"] for i, u in enumerate(uploads) if i != 2]).mean(0)
    torch.testing.assert_close(outcome.weights["conv1.weight"], honest)
    torch.testing.assert_close(uploads, untouched, rtol=0, atol=0)


def test_a_restored_filter_goes_on_alike(saved):
    previous, *uploads = map(load_file, saved[1])
    first, second = (new_filter(saved[0], e1=2, e2=2) for _ in range(2))
    first(previous, uploads)
    second.load_state_dict(first.state_dict())
    assert first(previous, uploads).scores == second(previous, uploads).scores


def test_misuse_is_named(saved):
    previous, *uploads = map(load_file, saved[1])
    with pytest.raises(InputError, match="treshold"):
        new_filter(saved[0], treshold=1)
    with pytest.raises(InputError, match="at least 2"):
        new_filter(saved[0])(previous, uploads[:1])
    with pytest.raises(InputError, match="do not fit"):
        new_filter(saved[0])({}, uploads)
    with pytest.raises(InputError, match="6 different names"):
        new_filter(saved[0])(previous, uploads, "aabcde")


def test_an_attacker_is_caught_again_once_its_upload_is_in_the_history(saved):
    previous, *uploads = map(load_file, saved[1])
    defense = new_filter(saved[0])
    for _ in range(2):
        assert defense(previous, uploads, "abcdef").excluded == [i == 2 for i in range(6)]


@pytest.mark.parametrize(
    "options", ["--config demo", "--shape 1 28 28 --classes 10 --mean 0.16 --std 0.28"]
)
def test_inspect_names_the_file_the_class_and_the_trigger(saved, tmp_path, options):
    result = invoke("inspect", *saved[1], *options.split(), "--out", "found")
    [line] = [line for line in result.output.splitlines() if "BACKDOORED" in line]
    assert "model 3.safetensors: BACKDOORED towards class 3" in line
    findings = json.loads((tmp_path / "found/findings.json").read_text())
    assert [finding["trigger"] for finding in findings if finding["excluded"]] == ["trigger-2"]
    assert load_file(tmp_path / "found/triggers.safetensors")["trigger-2"].shape == (1, 28, 28)
    assert (tmp_path / "found/trigger-2.png").is_file()


def test_inspect_refuses_a_pickle(saved, tmp_path):
    torch.save({}, tmp_path / "model.pt")
    result = invoke("inspect", *saved[1], "model.pt", "--config", "demo")
    assert (result.exit_code, "model.pt is a PyTorch file" in result.output) == (2, True)


FLOWER = """\
import sys
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from safetensors.torch import load_file
from flower_strategy import FilterFLStrategy
from fedml_filterfl import Filter, load_config
from fedml_filterfl.models.cnn import cnn

TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
previous, *uploads = map(load_file, sys.argv[1:])

class Grid:
    def get_node_ids(self):
        return range(len(uploads))

    def push_messages(self, messages):
        self.sent = {str(number): message for number, message in enumerate(messages)}
        for name, message in self.sent.items():
            message.metadata.__dict__["_message_id"] = name  # as Flower's own grids do
        return list(self.sent)

    def pull_messages(self, names):
        for message in map(self.sent.get, names):
            arrays = ArrayRecord(uploads[message.metadata.dst_node_id])
            content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
            yield Message(content, reply_to=message)

model = cnn((1, 28, 28), 10, load_config("demo").settings)
strategy = FilterFLStrategy(Filter(model, (1, 28, 28), mean=0.16, std=0.28), fraction_evaluate=0)
result = strategy.start(Grid(), ArrayRecord(previous), num_rounds=1)
model.load_state_dict(result.arrays.to_torch_state_dict())
print(result.train_metrics_clientapp[1]["excluded"])
"""


@pytest.mark.skipif(not find_spec("flwr"), reason="needs Flower: pip install flwr")
def test_the_flower_strategy_excludes_the_attacker(saved):
    quiet = {"PYTHONPATH": str(ROOT / "examples"), "FLWR_TELEMETRY_ENABLED": "0"}
    result = command("python", "-c", FLOWER, *saved[1], env=os.environ | quiet)
    assert result.stdout.split() == ["1"], result.stderr


@pytest.mark.parametrize(
    "change",
    [
        lambda name, tensor: (f"module.{name}", tensor),
        lambda name, tensor: (name, tensor.half()),
        lambda name, tensor: (name, tensor.float().numpy()),
    ],
    ids=["prefix", "float16", "arrays with float counters"],
)
def test_harmless_differences_are_converted(change):
    experiment = tiny_experiment()
    round, model = (
        first_round(experiment),
        build_network((3, 12, 12), 4, experiment.config.settings),
    )
    uploads = [dict(change(*item) for item in upload.items()) for upload in round.uploads]
    plain, changed = (
        Filter(model, (3, 12, 12), mean=0.5, std=0.5, e1=1, e2=1)(round.previous, given)
        for given in (round.uploads, uploads)
    )
    assert None not in changed.scores
    torch.testing.assert_close(changed.weights, plain.weights, atol=2e-3, rtol=1e-2)


def test_a_wrapped_model_gets_weights_that_it_can_load(saved):
    model = torch.nn.DataParallel(copy.deepcopy(saved[0]))
    previous, *uploads = ({f"module.{k}": t for k, t in load_file(p).items()} for p in saved[1])
    outcome = new_filter(model, e1=1, e2=1)(previous, uploads)
    assert list(outcome.weights) == list(previous)


def test_when_no_upload_fits_the_cause_is_raised(saved):
    previous, *uploads = map(load_file, saved[1])
    with pytest.raises(InputError, match=r"no upload is usable: conv1.bias has shape \(3,\)"):
        new_filter(saved[0])(previous, [u | {"conv1.bias": torch.zeros(3)} for u in uploads])
    with pytest.raises(InputError, match="pass copies"):
        new_filter(saved[0])(saved[0].state_dict(), [saved[0].state_dict() for _ in uploads])
