import torch
from hypothesis import given
from hypothesis import strategies as st

from fedml_filterfl.core import seeds
from fedml_filterfl.core.updates import Layout, nest, snapshot, unnest, weighted_mean
from tests.support import tiny_experiment


def test_flat_vectors_hold_parameters_only_and_read_back():
    model = tiny_experiment().task.model
    layout, weights = Layout.of(model), snapshot(model)
    vector = layout.flatten(weights)
    assert len(vector) == sum(p.numel() for p in model.parameters())
    assert layout.buffers == ("1.running_mean", "1.running_var", "4.running_mean", "4.running_var")
    assert all(
        torch.equal(t, weights[name]) for name, t in layout.unflatten(vector, weights).items()
    )


@given(st.lists(st.tuples(st.floats(-9, 9), st.integers(1, 500)), min_size=1, max_size=6))
def test_weighted_mean_matches_arithmetic(pairs):
    models = [{"w": torch.tensor(value), "count": torch.tensor(share)} for value, share in pairs]
    mean = weighted_mean(models, [share for _, share in pairs])
    expected = sum(value * share for value, share in pairs) / sum(share for _, share in pairs)
    assert abs(float(mean["w"]) - expected) < 1e-4
    assert mean["count"] == pairs[0][1]


def test_nested_states_stay_apart():
    merged = nest("1", {"a": 1}) | nest("10", {"a": 2})
    assert (unnest("1", merged), unnest("10", merged)) == ({"a": 1}, {"a": 2})


@given(st.sets(st.tuples(*[st.integers(0, 12)] * 3), min_size=2))
def test_every_seed_round_and_client_has_its_own_stream(triples):
    derived = {seeds.derive_seed(s, purpose, r, c) for s, r, c in triples for purpose in "ab"}
    assert len(derived) == 2 * len(triples)


def test_global_randomness_repeats_and_is_put_back():
    before, draws = torch.get_rng_state(), []
    for _ in range(2):
        with seeds.global_randomness(seeds.generator(0, "x")):
            draws.append(torch.rand(3))
    assert torch.equal(*draws)
    assert torch.equal(before, torch.get_rng_state())
