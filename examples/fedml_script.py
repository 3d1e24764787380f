"""An ordinary FedML script with its own data and model. One call adds the attack and FilterFL.

Run it with: python fedml_script.py --cf fedml_script.yaml
"""

import fedml
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedml_filterfl

fedml_filterfl.register()
args = fedml.init()

digits = load_digits()
images = nn.functional.pad(torch.tensor(digits.images).float()[:, None] / 16, (4, 4, 4, 4))
images, labels = (images - 0.1) / 0.3, torch.tensor(digits.target)
clients = args.client_num_in_total
shares = {c: TensorDataset(images[c:1500:clients], labels[c:1500:clients]) for c in range(clients)}
loaders = {c: DataLoader(share, args.batch_size, shuffle=True) for c, share in shares.items()}
sizes = {c: len(share) for c, share in shares.items()}
test = DataLoader(TensorDataset(images[1500:], labels[1500:]), 100)
dataset = [1500, len(test.dataset), None, test, sizes, loaders, dict.fromkeys(shares, test), 10]
model = nn.Sequential(
    nn.Conv2d(1, 8, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)
)

fedml.FedMLRunner(args, fedml.device.get_device(args), dataset, model).run()
