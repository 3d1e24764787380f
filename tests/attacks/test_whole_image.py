"""SIG, WaNet and the colour filter, against values worked out by hand."""

from types import SimpleNamespace

import pytest
import torch

from fedml_filterfl import Goal, InputError, Recipe
from fedml_filterfl.core.registry import ATTACKS


def trigger(name, shape=(3, 32, 32), rate=0.1, **settings):
    goal = Goal((1,), 0, rate, (0,), shape, 4, torch.device("cpu"), torch.Generator())
    return ATTACKS[name](ATTACKS[name].Settings(**settings), goal)


def poisoned(trigger, images, labels):
    local = SimpleNamespace(client=0, recipe=Recipe(1, 1280, 0.1), generator=torch.Generator())
    return trigger.poisoner(local)(images.clone(), labels.clone())


def pictures(count):
    return torch.rand(count, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def test_sig_is_a_sine_across_the_columns():
    row = trigger("sig").stamp(torch.full((1, 3, 32, 32), 0.5))[0, 2, 7]
    assert row[[0, 4]].tolist() == pytest.approx([0.5, 0.343], abs=1e-3)


def test_sig_with_clean_labels_stamps_only_the_target_class():
    images, labels = pictures(40), torch.arange(40) % 4
    new, same = poisoned(trigger("sig", rate=0.5, clean_label=True), images, labels)
    assert same.equal(labels)
    assert labels[(new != images).flatten(1).any(1)].tolist() == [1] * 5


def test_wanet_moves_pixels_a_little_and_not_at_all_without_strength():
    ramp = torch.linspace(0, 1, 32).expand(1, 3, 32, 32)
    pixels_moved = 31 * (trigger("wanet").stamp(ramp) - ramp).abs()
    assert 0.1 < pixels_moved.mean() < 0.4
    torch.testing.assert_close(trigger("wanet", strength=1e-9).stamp(pictures(2)), pictures(2))


def test_wanets_noise_mode_keeps_the_labels():
    wanet, images = trigger("wanet"), pictures(128)
    new, labels = poisoned(wanet, images, torch.zeros(128, dtype=torch.long))
    assert labels.tolist() == [1] * 12 + [0] * 116
    assert (new != images).flatten(1).any(1).tolist() == [True] * 36 + [False] * 92
    assert (new != wanet.stamp(images)).flatten(1).any(1)[:36].tolist() == [False] * 12 + [
        True
    ] * 24
    with pytest.raises(InputError, match="wanet_noise_ratio to 1"):
        trigger("wanet", rate=0.5)


def test_the_colour_filter_maps_each_pixel_alone():
    stamp = trigger("colour_filter").stamp
    assert stamp(torch.zeros(1, 3, 1, 1)).flatten().tolist() == pytest.approx([0.2, 0.12, 0])
    torch.testing.assert_close(stamp(pictures(2).flip(3).mT), stamp(pictures(2)).flip(3).mT)


def test_the_colour_filter_takes_grey_images_only_when_asked():
    with pytest.raises(InputError, match="needs colour"):
        trigger("colour_filter", (1, 8, 8))
    black = trigger("colour_filter", (1, 8, 8), on_grey=True).stamp(torch.zeros(1, 1, 1, 1))
    assert float(black) == pytest.approx(0.2 * (0.299 + 0.6 * 0.587))
