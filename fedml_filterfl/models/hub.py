"""FedML's models. The adapter holds the work, so that listing the names needs no FedML."""

from torch import nn

from fedml_filterfl.adapter.installed import require_fedml
from fedml_filterfl.data.base import Shape
from fedml_filterfl.registry import register_model
from fedml_filterfl.settings import Settings


@register_model("fedml:")
def fedml_model(shape: Shape, classes: int, settings: Settings) -> nn.Module:
    """FedML's own: fedml:lr, cnn, cnn_web, resnet18_gn, resnet56, mobilenet or mobilenet_v3."""
    require_fedml()
    from fedml_filterfl.adapter.hub_models import build_model

    return build_model(shape, classes, settings)
