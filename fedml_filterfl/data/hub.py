"""FedML's data sets. The adapter holds the work, so that listing the names needs no FedML."""

from fedml_filterfl.adapter.installed import require_fedml
from fedml_filterfl.data.base import ImageData
from fedml_filterfl.registry import register_dataset
from fedml_filterfl.settings import Settings


@register_dataset("fedml:")
def fedml_data(settings: Settings) -> ImageData:
    """With FedML's clients: fedml:mnist, femnist, fed_cifar100, cifar10, cifar100 or cinic10."""
    require_fedml()
    from fedml_filterfl.adapter.hub import load_data

    return load_data(settings)
