import pytest
import torch
from torch import nn

from fedml_filterfl import InputError
from fedml_filterfl.core.registry import MODELS
from fedml_filterfl.models.base import take_pixels
from tests.backends import need_module
from tests.support import tiny_config

need_module("MNN")

from fedml_filterfl.cluster.mnn_files import MnnFormat, predict  # noqa: E402

SHAPE = (3, 18, 14)


def prepared(model):
    """Give ``model`` statistics and counters that are not the initial ones."""
    model = take_pixels(model, (0.4, 0.5, 0.6), (0.2,)).to(memory_format=torch.channels_last)
    for _ in range(20):
        model(torch.rand(4, *SHAPE))
    return model.eval()


def built_in(name):
    return MODELS[name](SHAPE, 4, tiny_config(model_width=4).settings)


def other_layers():
    return nn.Sequential(
        nn.Conv2d(3, 4, (3, 5), stride=(2, 1), padding=(1, 2)),
        nn.GroupNorm(2, 4),
        nn.AvgPool2d(2),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(112, 4, bias=False),
        nn.BatchNorm1d(4),
    )


@pytest.mark.parametrize("name", ["lr", "cnn", "tiny_bn", "resnet8", "vgg16", None])
def test_a_file_runs_in_mnn_and_gives_the_weights_back(tmp_path, name):
    torch.manual_seed(0)
    tiny_config()
    model, path = prepared(built_in(name) if name else other_layers()), tmp_path / "model.mnn"
    files = MnnFormat(model, SHAPE)
    files.check(path)
    exactly = {"rtol": 0, "atol": 0, "check_stride": True}
    torch.testing.assert_close(files.read(path), dict(model.state_dict()), **exactly)
    pixels = torch.rand(1, *SHAPE)
    torch.testing.assert_close(predict(path, pixels), model(pixels), rtol=1e-3, atol=1e-4)


def test_fedmls_reader_loses_batch_norm_state(tmp_path):
    from fedml.cross_device.server_mnn.utils import read_mnn_as_tensor_dict

    model, path = prepared(built_in("resnet8")), tmp_path / "model.mnn"
    MnnFormat(model, SHAPE).write(path, model.state_dict())
    assert len(read_mnn_as_tensor_dict(str(path))) < len(model.state_dict())


@pytest.mark.parametrize(
    ("layer", "message"),
    [(nn.GELU(), "uses GELU"), (nn.MaxPool2d(2, dilation=2), "answers differ")],
)
def test_a_model_that_mnn_cannot_run_is_refused(tmp_path, layer, message):
    torch.manual_seed(0)
    model = nn.Sequential(layer, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 4))
    with pytest.raises(InputError, match=message):
        MnnFormat(prepared(model), SHAPE).check(tmp_path / "model.mnn")
