"""The work that ``peers.py`` hands to each simulator, and the usual PyTorch code for doing it."""

import json
import os
import time
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.transforms.functional import to_pil_image

from fedml_filterfl.core.updates import unnest
from fedml_filterfl.learning.task import build_network
from fedml_filterfl.settings import Settings

FOLDER = Path(os.environ["JOB"])
JOB = json.loads((FOLDER / "job.json").read_text())
COHORTS = JOB["cohorts"]
SETTINGS = Settings(**{k: v for k, v in JOB["settings"].items() if not k.endswith("_type")})
DEVICE = torch.device("cuda" if SETTINGS.using_gpu else "cpu")
CORES = len(os.sched_getaffinity(0))
TEST_BATCH = 128
torch.manual_seed(SETTINGS.random_seed)


@cache
def tensors() -> dict[str, torch.Tensor]:
    """Return the data, the clients' rows and the first model."""
    return load_file(FOLDER / "job.safetensors")


def network() -> torch.nn.Module:
    """Return the first model. It takes normalised images."""
    model = build_network(tuple(tensors()["train_images"].shape[1:]), 10, SETTINGS)
    model.load_state_dict(unnest("model", tensors()))
    return model.to(DEVICE)


def augmentations() -> list:
    """Return the training set's transforms of single images."""
    if not JOB["augment"]:
        return []
    return [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]


def normalise() -> transforms.Normalize:
    """Return the last transform."""
    return transforms.Normalize(tensors()["mean"].tolist(), tensors()["std"].tolist())


def share(client: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a client's bytes and labels; for None, the test set's."""
    if client is None:
        return tensors()["test_images"], tensors()["test_labels"]
    rows = tensors()[f"rows/{client}"]
    return tensors()["train_images"][rows], tensors()["train_labels"][rows]


class Pictures(Dataset):
    """As torchvision's MNIST and CIFAR10: bytes in memory, and a PIL image for each item."""

    def __init__(self, client: int | None) -> None:
        images, labels = share(client)
        self.images, self.labels = images.permute(0, 2, 3, 1).contiguous().numpy(), labels.tolist()
        steps = [] if client is None else augmentations()
        self.transform = transforms.Compose([*steps, transforms.ToTensor(), normalise()])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(to_pil_image(self.images[index])), self.labels[index]


@cache
def loader(client: int | None) -> DataLoader:
    """Return a client's loader; for None, the test set's."""
    if client is None:
        return DataLoader(Pictures(None), TEST_BATCH)
    return DataLoader(Pictures(client), SETTINGS.batch_size, shuffle=True)


def train(model: torch.nn.Module, client: int) -> int:
    """Train for the local epochs; return the number of the client's images."""
    optimizer = torch.optim.SGD(model.train().parameters(), SETTINGS.learning_rate)
    for _ in range(SETTINGS.epochs):
        for images, labels in loader(client):
            optimizer.zero_grad()
            F.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE)).backward()
            optimizer.step()
    return len(loader(client).dataset)


@torch.no_grad()
def accuracy(model: torch.nn.Module, batches=None) -> float:
    """Return the test accuracy in per cent."""
    model.eval().to(DEVICE)
    hits = [model(x.to(DEVICE)).argmax(1).cpu() == y for x, y in batches or loader(None)]
    return 100 * float(torch.cat(hits).float().mean())


class Clock:
    """Times the rounds after the first, and the test that follows the last."""

    def __init__(self) -> None:
        self.rounds, self.started = 0, 0.0

    def round_ended(self, test) -> None:
        """Count a round. After the last, call ``test`` for the accuracy and write the result."""
        self.rounds += 1
        if self.rounds == 1:
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            self.started = time.perf_counter()
        elif self.rounds == len(COHORTS):
            result = {"accuracy": test()}
            result["seconds"] = (time.perf_counter() - self.started) / (self.rounds - 1)
            (FOLDER / "result.json").write_text(json.dumps(result))
