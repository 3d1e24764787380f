import threading
from argparse import Namespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import MODELS
from fedml_filterfl.learning.task import load_task
from fedml_filterfl.models.base import denormalise, take_pixels
from fedml_filterfl.settings import Settings
from tests.support import tiny_config

RGB, INPUTS = (3, 32, 32), 3 * 12 * 12


def outline(name, shape=RGB, classes=10, **values):
    with torch.device("meta"):
        return MODELS[name](shape, classes, Settings(model=name, **values))


def layers(model, kind):
    return [layer for layer in model.modules() if isinstance(layer, kind)]


def tiny_model(**values):
    return load_task(tiny_config(**values).settings).model


def same(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


@pytest.mark.parametrize(
    ("name", "shape", "classes", "count"),
    [
        ("resnet8", RGB, 10, 4_896_394),
        ("resnet8", RGB, 43, 4_913_323),
        ("resnet18", RGB, 10, 11_173_962),
        ("resnet18", RGB, 100, 11_220_132),
        ("resnet18", (3, 64, 64), 200, 11_271_432),
        ("resnet34", RGB, 10, 21_282_122),
        ("vgg16", RGB, 10, 14_724_042),
        ("cnn", (1, 28, 28), 10, 416 + 12_832 + 65_664 + 1_290),
        ("lr", (1, 28, 28), 10, 7_850),
    ],
)
def test_parameter_counts(name, shape, classes, count):
    assert sum(p.numel() for p in outline(name, shape, classes).parameters()) == count


def test_resnet8_keeps_full_resolution_in_its_first_block():
    model = outline("resnet8")
    norms = layers(model, nn.BatchNorm2d)
    assert (len(norms), sum(norm.num_features for norm in norms)) == (9, 2688)
    images = torch.zeros(2, *RGB, device="meta")
    shapes = [model[:end](images).shape[1:] for end in (4, 5, 6)]
    assert shapes == [(128, 32, 32), (256, 16, 16), (512, 8, 8)]


@pytest.mark.parametrize("name", ["cnn", "resnet8", "resnet18", "resnet34", "vgg16"])
def test_model_width_scales_every_convolution(name):
    full, narrow = (layers(outline(name, model_width=w), nn.Conv2d) for w in (None, 4))
    factor = full[0].out_channels // 4
    assert [c.out_channels for c in full] == [factor * c.out_channels for c in narrow]


@pytest.mark.parametrize("shape", [(1, 4, 4), (3, 15, 40), (1, 16, 16), (3, 33, 17)])
def test_cnn_takes_any_shape(shape):
    assert MODELS["cnn"](shape, 7, Settings())(torch.zeros(2, *shape)).shape == (2, 7)


def test_a_model_normalises_its_pixels_and_keeps_its_names():
    model = take_pixels(nn.Identity(), (0.5, 0.25), (0.5, 0.25))
    pixels = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1)
    assert model(pixels).flatten().tolist() == [1, -1]
    assert torch.equal(denormalise(model, model(pixels)), pixels)
    assert not model.state_dict()


def test_group_norm_replaces_every_batch_norm():
    model = tiny_model(model="resnet8", model_width=3, model_norm="group")
    assert (len(layers(model, nn.GroupNorm)), layers(model, nn.BatchNorm2d)) == (9, [])


def test_a_run_can_start_from_a_saved_model(tmp_path):
    saved, path = tiny_model(random_seed=1), tmp_path / "model.safetensors"
    save_file({name: t.contiguous() for name, t in saved.state_dict().items()}, path)
    assert same(saved, tiny_model(initial_model=path)) and not same(saved, tiny_model())
    with pytest.raises(InputError, match="does not fit the model"):
        tiny_model(model="cnn", initial_model=path)
    torch.save(saved.state_dict(), path)
    with pytest.raises(InputError, match="is a PyTorch file"):
        tiny_model(initial_model=path)


@pytest.mark.parametrize(("name", "dataset"), [("lr", "mnist"), ("cnn", "femnist")])
def test_a_hub_model_computes_what_fedmls_does(name, dataset):
    from fedml_filterfl.adapter.hub_models import hub

    stock = hub.create(Namespace(model=name, dataset=dataset), 62).eval()
    ours = MODELS["fedml:"]((1, 28, 28), 62, Settings(model=f"fedml:{name}")).eval()
    ours.load_state_dict(stock.state_dict())
    images = torch.rand(2, 1, 28, 28)
    inputs = images.flatten(1) if name == "lr" else images[:, 0]
    torch.testing.assert_close(take_pixels(ours, [0.5], [2])(images), stock((inputs - 0.5) / 2))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": "fedml:rnn"}, "unknown FedML image model .* fedml:resnet56"),
        ({"model": "fedml:cnn"}, r"cannot take images of shape \(3, 12, 12\)"),
        ({"model": "fedml:lr", "model_width": 4}, "model_width cannot change"),
    ],
)
def test_a_hub_model_that_cannot_work_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        tiny_model(**values)


class Own(nn.Module):
    """Calls ``view``, so it works only in the standard memory layout."""

    def __init__(self, finish=lambda model, logits: logits, classes=4, extra=None):
        super().__init__()
        self.conv, self.output = nn.Conv2d(3, 3, 1), nn.LazyLinear(classes)
        self.finish, self.extra = finish, extra

    def forward(self, images):
        return self.finish(self, self.output(self.conv(images).view(len(images), -1)))


@pytest.fixture
def own(monkeypatch):
    def build(factory, **values):
        MODELS.entries()
        monkeypatch.setitem(MODELS._entries, "own", lambda shape, classes, settings: factory())
        return tiny_model(model="own", **values)

    return build


def test_an_own_model_is_seeded_lazy_layers_included(own):
    assert same(own(Own), own(Own))
    assert not torch.equal(own(Own).output.weight, own(Own, random_seed=1).output.weight)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_narrow_strided_projection_avoids_the_layout_that_crashes_pytorch(own, stride):
    layers = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 8, 1, stride), nn.Flatten(), nn.LazyLinear(4)
    assert own(lambda: nn.Sequential(*layers))[0].weight.is_contiguous() == (stride == 2)


def test_a_shared_instance_is_not_normalised_twice(own):
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(INPUTS, 4)), torch.rand(2, 3, 12, 12)
    own(lambda: model)
    torch.testing.assert_close(own(lambda: model)(images), model(2 * images - 1))


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: None, "instance of nn.Module, not NoneType"),
        (lambda: Own, "not the class Own"),
        (nn.Flatten, "no parameters to train"),
        (lambda: nn.Linear(2, 2).requires_grad_(False), "no parameters to train"),
        (lambda: nn.Linear(5, 4), r"cannot take images of shape \(3, 12, 12\)"),
        (lambda: nn.ModuleList([nn.Linear(2, 2)]), "forward"),
        (lambda: Own().double(), "cannot take images"),
        (lambda: Own(classes=3), r"\(batch, 4\) logits; .* \(2, 3\)"),
        (lambda: Own(classes=1000), r"\(2, 1000\) .* 4 classes"),
        (lambda: Own(lambda _, y: {"logits": y}), "returned dict"),
        (lambda: Own(lambda m, y: (y, y) if m.training else y), "training mode: it returns tuple"),
        (lambda: Own(lambda _, y: y.detach()), "training mode"),
        (lambda: Own(extra=threading.Lock()), "cannot be copied"),
        (lambda: 1 / 0, r"failed at .*test_models.py:\d+: ZeroDivisionError"),
    ],
)
def test_an_unusable_model_is_explained(own, factory, message):
    with pytest.raises(InputError, match=f"model 'own' .*{message}"):
        own(factory)
