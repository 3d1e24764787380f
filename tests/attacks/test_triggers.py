"""The fixed triggers, and how batches are poisoned."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

from fedml_filterfl import InputError
from fedml_filterfl.attacks.adversary.targets import Triggers
from fedml_filterfl.attacks.base import Quota
from fedml_filterfl.attacks.common.pool import Pool
from fedml_filterfl.attacks.triggers.reflect import blur, ghost
from fedml_filterfl.data.base import Share
from tests.attacks.attackers import ATTACKERS, attack, begin, changed, noise, part

STRIPE = {(row, column) for row in (0, 3) for column in (0, 1, 2, 3, 6, 7, 8, 9)}
CORNERS = {(r + down, c + across) for r, c in STRIPE for down in (0, 24) for across in (0, 18)}


def turn_with(batch_size):
    local = begin(attack("badnets"))
    return replace(local, client=ATTACKERS[0], recipe=replace(local.recipe, batch_size=batch_size))


def save(name, pixels, dtype=np.uint8):
    Image.fromarray(np.array(pixels, dtype)).save(name)
    return name


@pytest.mark.parametrize(
    ("pattern", "positions", "colour"),
    [
        (1, STRIPE, [1, 1, 1]),
        (2, CORNERS, [1, 1, 1]),
        (3, STRIPE, [1, 0, 0]),
        (4, CORNERS, [1, 0, 0]),
    ],
)
def test_the_papers_patterns(pattern, positions, colour):
    trigger, images = part("badnets", pattern=pattern), noise()
    stamped = trigger.stamp(images)
    assert changed(images, stamped) == positions
    assert all(stamped[0, :, row, column].tolist() == colour for row, column in positions)
    assert torch.equal(trigger.stamp(stamped), stamped)
    assert torch.equal(images, noise())


def test_a_batch_of_128_has_38_poisoned():
    images, labels = part("badnets").poisoner(turn_with(128))(noise(128), torch.zeros(128).long())
    assert labels.sum() == 38
    assert torch.equal((images != noise(128)).flatten(1).any(1), labels == 1)


def test_a_low_rate_holds_with_small_batches():
    poison = part("badnets", rate=0.05).poisoner(turn_with(8))
    assert sum(poison(noise(8), torch.zeros(8).long())[1].sum() for _ in range(50)) == 20


@given(st.integers(1, 100), st.lists(st.integers(0, 64), min_size=1, max_size=30))
def test_a_quota_is_exact_over_a_turn(percent, sizes):
    quota = Quota(percent / 100)
    counts = [quota.take(size) for size in sizes]
    assert all(0 <= count <= size for count, size in zip(counts, sizes, strict=True))
    assert sum(counts) == math.ceil(percent * sum(sizes) / 100)


@pytest.mark.parametrize("batch", [2, 64])
def test_targets_share_the_rate_and_each_gets_its_own_trigger(batch):
    targets = (1, 2, 3, 4, 5)
    members = [part("badnets", targets=targets, slot=slot, rate=0.5) for slot in range(5)]
    poison, counts = Triggers(members).poisoner(turn_with(batch)), torch.zeros(6)
    for _ in range(640 // batch):
        images, labels = poison(noise(batch), torch.zeros(batch).long())
        counts += labels.bincount(minlength=6)
        for member in members:
            rows = labels == member.goal.target
            assert torch.equal(images[rows], member.stamp(noise(batch))[rows])
    assert counts[1:].unique().numel() == 1 and 0.45 <= counts[1:].sum() / 640 <= 0.5
    places = [changed(noise(), member.stamp(noise())) for member in members]
    assert all(len(place) == 16 for place in places)
    assert not any(first & second for first, second in combinations(places, 2))


def test_a_users_picture_with_transparency():
    logo = save("logo.PNG", [[[255, 0, 0, 255], [9, 9, 9, 0], [0, 0, 255, 51]]])
    images = noise()
    stamped = part("badnets", image=logo, row=5, column=7).stamp(images)
    assert changed(images, stamped) == {(5, 7), (5, 9)}
    assert stamped[0, :, 5, 7].tolist() == [1, 0, 0]
    assert torch.allclose(stamped[:, 2, 5, 9], 0.8 * images[:, 2, 5, 9] + 0.2)


def test_a_users_mask_alone_and_with_a_picture():
    mask, images = save("mask.png", [[0, 65535]], np.uint16), noise(shape=(1, 28, 28))
    assert part("badnets", (1, 28, 28), mask=mask).stamp(images)[0, 0, 0, 1] == 1
    picture = save("grey.bmp", [[[51] * 3] * 2])
    stamped = part("badnets", (1, 28, 28), mask=mask, image=picture).stamp(images)
    assert changed(images, stamped) == {(0, 1)}
    assert stamped[0, 0, 0, 1] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image": "missing.png"}, "missing.png"),
        ({"image": "text.png"}, "text.png is damaged"),
        ({"mask": "black.png"}, "covers no pixel"),
        ({"image": "full.png"}, "hide the whole image"),
        ({"image": "black.png", "column": 27}, "needs 1×29 pixels"),
        ({"image": "full.png", "mask": "black.png"}, "differ in size"),
        ({"image": "black.png", "targets": (1, 2)}, "each of the 2 targets"),
        ({"image": "black.png", "pattern": 2}, "not both"),
        ({"row": 3}, "your own image or mask"),
        ({"pattern": 3, "shape": (1, 28, 28)}, "not in colour"),
        ({"shape": (1, 8, 8)}, "needs 4×10 pixels"),
    ],
)
def test_a_patch_that_cannot_work_is_refused(tmp_path, settings, message):
    save("black.png", [[0, 0]])
    save("full.png", np.ones((28, 28)))
    (tmp_path / "text.png").write_text("not a picture")
    with pytest.raises(InputError, match=message):
        part("badnets", **settings)


@pytest.mark.parametrize("pieces", [1, 3, 4, 5])
def test_dba_pieces_are_disjoint_and_make_the_trigger(pieces):
    trigger, images = part("dba", pieces=pieces), noise()
    found = [changed(images, trigger.training_stamp(client)(images)) for client in ATTACKERS]
    assert sum(map(len, found[:pieces])) == 16 and all(found)
    assert set().union(*found) == changed(images, trigger.stamp(images)) == STRIPE
    assert found[pieces:] == found[: len(found) - pieces]


def test_dba_trains_on_one_bar_only():
    images, _ = part("dba").poisoner(turn_with(64))(noise(64), torch.zeros(64).long())
    assert changed(noise(64), images) == {(0, 0), (0, 1), (0, 2), (0, 3)}


@given(st.floats(0.01, 0.99))
def test_blended_moves_no_pixel_further_than_alpha(alpha):
    trigger, images = part("blended", alpha=alpha), noise()
    stamped, key = trigger.stamp(images), trigger.stamp(torch.zeros(1, 3, 28, 28)) / alpha
    assert (stamped - images).abs().max() <= alpha
    assert torch.allclose(stamped, (1 - alpha) * images + alpha * key, atol=1e-6)
    assert key.std() > 0.2


def test_blended_makes_a_colour_key_grey_and_fits_it():
    key = save("key.jpg", np.full((50, 70, 3), (255, 0, 0)))
    trigger = part("blended", (1, 28, 28), image=key, alpha=0.5)
    assert torch.allclose(trigger.stamp(torch.zeros(1, 1, 28, 28)), torch.tensor(0.15), atol=0.01)
    assert not trigger.cautions() and part("blended").cautions()


def test_reflect_gives_each_image_its_own_repeatable_reflection():
    trigger, images = part("reflect"), noise(40)
    stamped = trigger.stamp(images)
    assert stamped.min() >= 0 and stamped.max() <= 1
    assert torch.allclose(part("reflect").stamp(images[7:9]), stamped[7:9], atol=1e-6)
    assert not torch.allclose(part("reflect", seed=1).stamp(images), stamped, atol=0.05)
    variants = trigger.variants(images)
    assert len(variants.unique()) > 30
    assert set(trigger.is_ghost[variants].flatten().tolist()) == {True, False}


def test_reflects_ghost_and_blur_of_one_point():
    point, one = torch.zeros(1, 1, 11, 15), torch.ones(1, 1, 1, 1)
    point[..., 5, 5] = 1
    doubled = ghost(point, torch.tensor([[2.0, 1.0]]), 0.25 * one)[0, 0]
    assert [doubled[5, 5], doubled[6, 7], doubled.sum()] == pytest.approx([0.25, 0.75, 1], abs=1e-5)
    soft = blur(point, one)[0, 0]
    assert [soft[5, 5], soft[5, 6]] == pytest.approx([0.1592, 0.0965], abs=1e-3)


def test_clean_label_keeps_labels_and_raises_the_loss_within_its_radius():
    experiment = attack("clean_label", attack_poison_rate=1, clean_label_radius=0.1)
    local, trigger = begin(experiment), experiment.adversary.trigger
    clean, truth = local.data.tensors()
    local.model.train()
    images, labels = trigger.poisoner(local)(clean.clone(), truth.clone())
    assert local.model.training
    assert all(torch.equal(t, local.received[k]) for k, t in local.model.state_dict().items())
    own, stamped = truth == 1, trigger.stamp(clean)
    assert own.any() and torch.equal(labels, truth) and torch.equal(images[~own], clean[~own])
    assert 0.09 < (images - stamped)[own].abs().max() <= 0.1 + 1e-6
    assert images.min() >= 0 and images.max() <= 1
    before, after = (
        F.cross_entropy(local.model.eval()(x[own]), truth[own]) for x in (stamped, images)
    )
    assert after > 2 * before


def test_a_pool_draws_an_epoch_from_all_members_without_repeats():
    labels = torch.arange(30)
    images = labels.view(-1, 1, 1, 1) / 30
    pool = Pool([Share(images, labels, rows) for rows in labels.split([3, 20, 7])], 12)
    generator, seen = torch.Generator().manual_seed(0), set()
    for _ in range(20):
        batches = list(pool.batches(5, generator))
        assert [len(y) for _, y in batches] == [5, 5, 2]
        assert all(torch.equal(x.flatten(), y / 30) for x, y in batches)
        epoch = {label for _, y in batches for label in y.tolist()}
        assert len(epoch) == 12
        seen |= epoch
    assert len(seen) == 30
