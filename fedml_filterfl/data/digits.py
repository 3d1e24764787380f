"""The UCI handwritten digits (Alpaydin and Kaynak, 1998), which ship with scikit-learn."""

import torch
from torch.nn import functional as F

from fedml_filterfl.core.registry import register_dataset
from fedml_filterfl.data.base import ImageData
from fedml_filterfl.settings import Settings


@register_dataset("digits")
def digits(settings: Settings) -> ImageData:
    """1,797 small digits, enlarged to MNIST's 28×28; every fifth is for testing. No download."""
    from sklearn.datasets import load_digits

    source = load_digits()
    small = torch.tensor(source.images, dtype=torch.float32).unsqueeze(1) / 16
    images = F.pad(F.interpolate(small, size=20, mode="bilinear"), (4, 4, 4, 4)).clamp(0, 1)
    labels = torch.tensor(source.target)
    test = torch.arange(len(labels)) % 5 == 0
    return ImageData(images[~test], labels[~test], images[test], labels[test], (0.16,), (0.28,))
