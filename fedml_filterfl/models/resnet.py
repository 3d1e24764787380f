"""Residual networks (He et al., 2016) in their form for small images: a 3×3 stem, no pooling."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from fedml_filterfl.core.registry import register_model
from fedml_filterfl.data.base import Shape
from fedml_filterfl.settings import Settings


class Block(nn.Module):
    """Two 3×3 convolutions and a shortcut, which is projected where the shape changes."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride != 1 or inputs != outputs:
            self.shortcut.append(nn.Conv2d(inputs, outputs, 1, bias=False))
            self.shortcut.append(nn.BatchNorm2d(outputs))

    def forward(self, features: Tensor) -> Tensor:
        """Return the block's activations."""
        inner = self.bn1(self.conv1(features)).relu_()
        # The same as a strided 1×1 convolution, which can crash: see ``base.fastest_layout``.
        # A slice would do too, but its gradient is not channels-last, which slows all before it.
        kept = F.avg_pool2d(features, 1, self.stride) if self.stride > 1 else features
        return (self.bn2(self.conv2(inner)) + self.shortcut(kept)).relu_()


def resnet(channels: int, classes: int, width: int, stages: Sequence[int]) -> nn.Module:
    """Build stages of so many blocks. Each later stage doubles the width and halves the side."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(channels, width, 3, padding=1, bias=False),
        bn1=nn.BatchNorm2d(width),
        relu=nn.ReLU(),
    )
    for stage, blocks in enumerate(stages, start=1):
        stride = 1 if stage == 1 else 2
        first = Block(width, width * stride, stride)
        width *= stride
        rest = (Block(width, width, 1) for _ in range(blocks - 1))
        layers[f"layer{stage}"] = nn.Sequential(first, *rest)
    layers.update(
        pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), output=nn.Linear(width, classes)
    )
    return nn.Sequential(layers)


@register_model("resnet8")
def resnet8(shape: Shape, classes: int, settings: Settings) -> nn.Module:
    """The FilterFL paper's wide ResNet-8: 128, 256 and 512 channels."""
    return resnet(shape[0], classes, settings.model_width or 128, (1, 1, 1))


@register_model("resnet18")
def resnet18(shape: Shape, classes: int, settings: Settings) -> nn.Module:
    """ResNet-18 for small images: 64 to 512 channels."""
    return resnet(shape[0], classes, settings.model_width or 64, (2, 2, 2, 2))


@register_model("resnet34")
def resnet34(shape: Shape, classes: int, settings: Settings) -> nn.Module:
    """ResNet-34 for small images: 64 to 512 channels."""
    return resnet(shape[0], classes, settings.model_width or 64, (3, 4, 6, 3))
