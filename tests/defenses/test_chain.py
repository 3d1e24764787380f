import pytest
from pytest import approx

from fedml_filterfl.defenses.chain import Chain
from fedml_filterfl.errors import InputError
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
