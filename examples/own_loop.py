"""FilterFL inside a plain PyTorch loop, with no FedML. Client 0 plants a backdoor."""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn

from fedml_filterfl import Filter

torch.manual_seed(0)
digits = load_digits()
images = nn.functional.pad(torch.tensor(digits.images).float()[:, None] / 16, (4, 4, 4, 4))
labels = torch.tensor(digits.target)
model = nn.Sequential(
    nn.Conv2d(1, 8, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)
)


def train(model, client):
    x, y = images[client::8].clone(), labels[client::8].clone()
    if client == 0:
        x[::3, :, :2, :4], y[::3] = 1, 7
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for batch in torch.randperm(len(y)).repeat(3).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return model.state_dict()


defense = Filter(model, (1, 16, 16), mean=0, std=1)  # this model takes plain pixels
for round in range(1, 6):
    uploads = [train(copy.deepcopy(model), client) for client in range(8)]
    outcome = defense(model.state_dict(), uploads, clients=range(8))
    model.load_state_dict(outcome.weights)
    for client, decision in enumerate(outcome.decisions):
        if decision.excluded:
            print(f"round {round}: client {client} is excluded, suspected class {decision.suspect}")
