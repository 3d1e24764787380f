from dataclasses import replace

import pytest
from pytest import approx

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.defenses.base import Decision, Defense, Verdict, verdict_of
from fedml_filterfl.defenses.chain import Chain
from tests.defenses.rounds import defense, excluded, scores, vector_round
from tests.support import tiny_config


def chain(**links):
    built = {name: defense(name, 6, **settings) for name, settings in links.items()}
    return Chain(built, defense("median").setup)


def test_a_filter_then_a_rule():
    verdict = chain(multikrum={}, median={}).aggregate(vector_round([100, 0, 1, 2, 4, 8]))
    assert verdict.weights["w"] - 1 == 2
    assert scores(verdict) == [27284, 21, 11, 9, 29, 101]
    assert excluded(verdict) == [0] and verdict.decisions[0].reason.startswith("multikrum: ")


def test_the_order_of_clipping_and_filtering_matters():
    round, clip = vector_round([-3, 0, 1, 2, 3, 100]), {"bound": 2}
    first = chain(norm_diff_clipping=clip, multikrum={}).aggregate(round)
    assert (excluded(first), first.weights["w"] - 1) == ([0], approx(7 / 5))
    last = chain(multikrum={}, norm_diff_clipping=clip).aggregate(round)
    assert (excluded(last), last.weights["w"] - 1) == ([5], approx(3 / 5))


def test_exclusions_of_two_filters_land_on_the_right_uploads():
    verdict = chain(multikrum={}, krum={}).aggregate(vector_round([100, 0, 1.5, 2, 4, 8]))
    assert [d.reason.partition(":")[0] for d in verdict.decisions] == [
        "multikrum",
        "krum",
        "",
        *["krum"] * 3,
    ]
    assert verdict.weights["w"] - 1 == 1.5


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("median, krum", "'median' combines the uploads in its own way"),
        ("flame, flip, weak_dp", "leaves none for 'weak_dp'"),
        ("norm_diff_clipping, ideal", "yardstick"),
        (["median", "wise_median"], "only once"),
        ("krum, none", "unknown defense 'none'"),
    ],
)
def test_senseless_chains_are_refused(names, message):
    with pytest.raises(InputError, match=message):
        tiny_config(defense_type=names)


class Damping(Defense):
    """Gives the uploads the weights 0.1, 0.3 and 0.4, and drops the fourth."""

    role = "filters"

    def aggregate(self, round):
        return Verdict(
            round.blend([0.1, 0.3, 0.4, 0]), [Decision()] * 3 + [Decision(excluded=True)]
        )


class OwnSums(Defense):
    def aggregate(self, round):
        return Verdict(dict(round.uploads[0]), [Decision()] * len(round.uploads))


@pytest.mark.parametrize(
    ("name", "settings", "weights", "step"),
    [
        ("weak_dp", {"stddev": 0}, [0.1, 0.3, 0.4, 0], 2.3),
        ("multikrum", {}, [0.1, 0.3, 0.4, 0], 2.3),
        ("rlr", {"threshold": 0, "rate": 0.5}, [0.05, 0.15, 0.2, 0], 1.15),
        ("norm_diff_clipping", {"bound": 2}, [0.1, 0.3, 0.2, 0], 1.5),
        ("median", {}, [None, None, None, 0], 2 * 0.8 * 0.3 / 0.4),
    ],
)
def test_the_next_link_keeps_the_weights_and_the_shorter_step(name, settings, weights, step):
    last = defense(name, 4, **settings)
    links = Chain({"damping": Damping(None, last.setup), name: last}, last.setup)
    verdict = links.aggregate(vector_round([1, 2, 4, 100]))
    assert [d.weight for d in verdict.decisions] == approx(weights)
    assert float(verdict.weights["w"] - 1) == approx(step)
    assert not any("dropped" in caution for caution in links.cautions())


def test_a_link_that_may_drop_the_weights_is_reported():
    setup = defense("median").setup
    links = Chain({"damping": Damping(None, setup), "own": OwnSums(None, setup)}, setup)
    links.aggregate(vector_round([1, 2, 4, 100]))
    assert "may have dropped" in links.cautions()[0]


def test_a_weight_that_a_plugin_has_made_untrue_is_not_recorded():
    class Halving(Defense):
        def aggregate(self, round):
            halved = [upload | {"w": (upload["w"] + 1) / 2} for upload in round.uploads]
            decisions = [Decision()] * 2
            return Verdict(replace(round, uploads=halved).average(decisions), decisions)

    verdict = verdict_of(Halving(None, None), vector_round([1, 2]))
    assert [d.weight for d in verdict.decisions] == [None, None]
