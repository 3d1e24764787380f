"""The names of FedML's data sets and models. Listing them needs no FedML."""

from torch import nn

from fedml_filterfl.adapter.installed import require_fedml
from fedml_filterfl.core.registry import register_dataset, register_model
from fedml_filterfl.data.base import ImageData, Shape
from fedml_filterfl.settings import Settings


@register_dataset("fedml:")
def fedml_data(settings: Settings) -> ImageData:
    """With FedML's clients: fedml:mnist, femnist, fed_cifar100, cifar10, cifar100 or cinic10."""
    require_fedml()
    from fedml_filterfl.adapter.hub_data import load_data

    return load_data(settings)


@register_model("fedml:")
def fedml_model(shape: Shape, classes: int, settings: Settings) -> nn.Module:
    """FedML's: fedml:lr, cnn, cnn_web, resnet18_gn, resnet20, resnet56, mobilenet(_v3)."""
    require_fedml()
    from fedml_filterfl.adapter.hub_models import build_model

    return build_model(shape, classes, settings)
