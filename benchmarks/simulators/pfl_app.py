"""pfl-research's FedAvg on preprocessed tensors, with a process on each core, as it advises."""

import os
import sys
from functools import partial
from itertools import chain, cycle

import job
import torch
from torch.nn import functional as F
from torchvision import transforms

if "RANK" not in os.environ:
    processes = min(job.CORES, len(job.COHORTS[0]))
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc_per_node={processes}",
        "--master_addr=127.0.0.1",
    ]
    os.execv(sys.executable, [sys.executable, *launcher, __file__])
os.environ["PFL_PYTORCH_DEVICE"] = job.DEVICE.type

from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel

settings, clock, normalise = job.SETTINGS, job.Clock(), job.normalise()
augment = transforms.Compose(job.augmentations())


class Shuffled(Dataset):
    """pfl's own ``Dataset`` neither shuffles nor augments."""

    def iter(self, batch_size):
        images, labels = self.raw_data
        for rows in torch.randperm(len(labels)).split(batch_size):
            batch = images[rows]
            if augment.transforms:
                batch = normalise(torch.stack(list(map(augment, batch))))
            yield batch, labels[rows]


def user(client: int) -> Dataset:
    """Return a client's data as floats."""
    images, labels = job.share(client)
    return Shuffled((images / 255 if augment.transforms else normalise(images / 255), labels))


class Timing(TrainingProcessCallback):
    """Tells the clock, and tests on the first process."""

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        if os.environ["RANK"] == "0":
            clock.round_ended(test)
        return False, Metrics()


def test() -> float:
    """Use every core: the other processes are done."""
    torch.set_num_threads(job.CORES)
    return job.accuracy(network, test_batches)


images, labels = job.share(None)
test_batches = list(
    zip(normalise(images / 255).split(job.TEST_BATCH), labels.split(job.TEST_BATCH), strict=True)
)
network = job.network()
network.loss = lambda x, y: F.cross_entropy(network.train()(x), y)
network.metrics = lambda x, y: {"images": Weighted(len(y), 1)}
model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1.0))
users = {client: user(client) for client in set(chain(*job.COHORTS))}
sizes = {client: len(data) for client, data in users.items()}
sample = partial(next, cycle(chain(*job.COHORTS)))
data = FederatedDataset(users.__getitem__, sample, user_id_to_weight=sizes)
FederatedAveraging().run(
    NNAlgorithmParams(len(job.COHORTS), 10**6, len(job.COHORTS[0]), None),
    SimulatedBackend(data, None, [WeightByDatapoints()]),
    model,
    NNTrainHyperParams(
        local_num_epochs=settings.epochs,
        local_learning_rate=settings.learning_rate,
        local_batch_size=settings.batch_size,
    ),
    NNEvalHyperParams(job.TEST_BATCH),
    [Timing()],
)
