"""The image classifiers of FedML's model hub, with their weights under FedML's names."""

import io
import math
from collections.abc import Callable
from contextlib import redirect_stdout

from fedml.model import model_hub as hub
from fedml.model.cv.resnet import resnet20
from torch import Tensor, nn

from fedml_filterfl.core.errors import InputError, unknown_name
from fedml_filterfl.data.base import Shape
from fedml_filterfl.settings import Settings


def _lr(shape: Shape, classes: int) -> nn.Module:
    model = hub.LogisticRegression(math.prod(shape), classes)
    model.register_forward_pre_hook(_flatten)
    return model


def _cnn(shape: Shape, classes: int) -> nn.Module:
    model = hub.CNN_DropOut()
    model.linear_2 = nn.Linear(model.linear_2.in_features, classes)
    model.register_forward_pre_hook(_drop_channel)
    return model


def _cnn_web(shape: Shape, classes: int) -> nn.Module:
    model = hub.CNN_WEB()
    model.fc3 = nn.Linear(model.fc3.in_features, classes)
    return model


def _flatten(model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].flatten(1)


def _drop_channel(model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].squeeze(1)


# ``fedml.model.create`` ties each to a data set's name, and gives some 62 or 1,000 outputs.
BUILDERS: dict[str, Callable[[Shape, int], nn.Module]] = {
    "fedml:lr": _lr,
    "fedml:cnn": _cnn,
    "fedml:cnn_web": _cnn_web,
    "fedml:resnet18_gn": lambda _, classes: hub.resnet18(num_classes=classes),
    "fedml:resnet20": lambda _, classes: resnet20(class_num=classes),
    "fedml:resnet56": lambda _, classes: hub.resnet56(class_num=classes),
    "fedml:mobilenet": lambda _, classes: hub.mobilenet(class_num=classes),
    "fedml:mobilenet_v3": lambda _, classes: hub.MobileNetV3("LARGE", num_classes=classes),
}


def build_model(shape: Shape, classes: int, settings: Settings) -> nn.Module:
    """Build ``settings.model`` with one output for each class."""
    if settings.model not in BUILDERS:
        raise InputError(unknown_name("FedML image model", settings.model, BUILDERS))
    if settings.model_width:
        raise InputError(f"model_width cannot change {settings.model}; leave it out")
    with redirect_stdout(io.StringIO()):  # some print a line for each layer
        return BUILDERS[settings.model](shape, classes)
