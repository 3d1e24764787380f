"""Which files get FedML's defaults, and what those make of them."""

from pathlib import Path

import pytest

from fedml_filterfl import InputError, load_config
from fedml_filterfl.adapter.hub_data import LOADERS
from fedml_filterfl.adapter.hub_models import BUILDERS
from fedml_filterfl.cluster.placement import MOST_BY_DEFAULT, local_workers
from fedml_filterfl.settings import fedml_defaults, files
from fedml_filterfl.settings.config import check_config
from tests.fedml_configs import STOCK, stock_config, stock_file

BYZANTINE = {"enable_attack": True, "attack_type": "byzantine", "attack_mode": "flip"}


def says(config, text):
    return sum(text in notice for notice in config.notices) == 1


def test_a_plain_fedml_file_gets_fedmls_meaning_with_one_notice():
    config = stock_config(dataset="CIFAR10", model="resnet20", using_gpu=True, lr=1, wd=1)
    expected = {
        "defaults": "fedml",
        "dataset": "fedml:cifar10",
        "model": "fedml:resnet20",
        "momentum": 0,
        "weight_decay": 0,
        "lr_decay": 1,
        "client_weighting": "samples",
        "cutout": 16,
        "drop_last": True,
        "using_gpu": "auto",
    }
    assert expected.items() <= files.flatten(config.document()).items()
    for text in ("FedML's defaults apply", "weight_decay is 0, not 0.001", "using_gpu is auto"):
        assert says(config, text)


@pytest.mark.parametrize(
    "values",
    [
        {"lr_decay": 0.998},
        {"krum_keep": 1},
        {"defense_type": "filterfl"},
        {"attack_type": "badnets"},
        {"dataset": "digits"},
        {"dataset": "fedml:mnist"},
        {"model": "resnet8"},
    ],
)
def test_a_file_with_anything_of_ours_keeps_our_defaults_unless_it_has_bootstrap(values):
    config = stock_config(**values)
    assert (config.settings.momentum, config.settings.weight_decay) == (0.9, 0.001)
    assert says(config, "set defaults=fedml")
    assert stock_config(**values, bootstrap="x.sh").settings.momentum == 0


def test_the_file_decides_and_only_the_key_itself_overrides_that():
    assert stock_config("defense_type=filterfl", "lr_decay=0.9").settings.defaults == "fedml"
    ours = stock_config("defaults=filterfl")
    assert (ours.settings.model, ours.settings.momentum, ours.notices) == ("lr", 0.9, ())
    assert load_config("mnist", ["defaults=FedML"]).settings.model == "fedml:cnn"
    Path("short.yaml").write_text("train_args: {dataset: mnist, using_mlops: false}")
    assert load_config("short.yaml").settings.defaults == "filterfl"


@pytest.mark.parametrize(
    "values",
    [
        {"dataset": "femnist", "model": "cnn", "client_optimizer": "adam"},
        {"training_type": "cross_silo", "backend": "MQTT_S3", "client_num_in_total": 1},
        {"federated_optimizer": "FedOpt", "server_optimizer": "adam"},
        {"defense_type": "multikrum", **BYZANTINE, "byzantine_client_num": 1},
    ],
)
def test_the_resolved_config_reads_back_as_itself(values):
    document = stock_config(**values).document()
    again = check_config(files.flatten(document))
    assert again.document() == document
    assert not says(again, ", not ")


def test_keys_that_fedml_reads_in_its_own_way():
    adam = stock_config(client_optimizer="Adam").settings
    assert (adam.client_optimizer, adam.weight_decay) == ("amsgrad", 0.001)
    assert stock_config(dataset="femnist", model="cnn").settings.batch_size == 20
    assert stock_config(defense_type="multikrum").defenses["multikrum"].keep == 1
    assert stock_config(defense_type="multikrum", krum_param_m=2).defenses["multikrum"].keep == 2
    many = {"client_num_in_total": 1000, "client_num_per_round": 20}
    attack = stock_config(**many, **BYZANTINE, byzantine_client_num=5).settings
    assert (attack.attack_malicious_fraction, attack.attack_per_round) == (0.25, 5)
    assert local_workers(stock_config(**many, worker_num=20).settings) <= MOST_BY_DEFAULT


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ({"defense_type": "rfa"}, "geo_median finds"),
        ({"attack_type": "label_flipping"}, "flipped copy goes unused"),
        ({"model": "cnn"}, "FedML's has 62"),
        ({"momentum": 0.5}, "momentum applies"),
        ({"model": "resnet18", "bootstrap": "x.sh"}, "resnet18 is our model"),
        ({"defense_type": "krum"}, "FedML also needs enable_defense"),
        ({"defense_type": "crfl", "clip_threshold": 50}, "crfl's bound is fixed"),
        ({"federated_optimizer": "FedProx"}, "fedprox_mu=0.01"),
    ],
)
def test_a_departure_gets_a_notice_only_where_it_applies(values, text):
    assert says(stock_config(**values), text)
    assert not any("departure" in notice for notice in stock_config().notices)


def test_another_defense_on_the_command_line_leaves_the_files_keys_idle():
    config = stock_config("defense_type=filterfl", defense_type="slsgd", alpha=0.9, trim_param_b=1)
    assert list(config.defenses) == ["filterfl"] and says(config, "alpha has no effect")
    assert not says(config, "enable_defense")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"dataset": "shakespeare", "model": "rnn"}, r"'shakespeare' \(text\) is not supported"),
        ({"attack_type": "dlg"}, "'dlg' is not supported"),
        ({"defense_type": "diff_clipping", "norm_bound": 1}, "use 'norm_diff_clipping'"),
        ({"scenario": "hierarchical"}, "hierarchical silos are not supported"),
        ({"ml_engine": "jax"}, "only torch is supported, not jax"),
        ({"model": "resnet2O"}, "Did you mean 'resnet20'"),
        ({"weight_decay": -1}, "weight_decay"),
        ({"defaults": "filterfl", "dataset": "femnist"}, "write fedml:femnist"),
        ({"defaults": "fedml", "dataset": "digits", "normalisation": "fedml"}, "not for digits"),
    ],
)
def test_what_cannot_run_gets_one_message(values, message):
    with pytest.raises(InputError, match=message) as caught:
        stock_config(**values)
    assert len(caught.value.problems) == 1


def test_the_keys_of_a_refused_part_share_one_line_but_a_misspelling_has_its_own():
    own = {"gmf": 0, "dampening": 0, "comm_rounds": 2}
    with pytest.raises(InputError) as caught:
        stock_config(federated_optimizer="FedNova", **own)
    algorithm, misspelt, rest = caught.value.problems
    assert "FedNova" in algorithm and "Did you mean 'comm_round'" in misspelt
    assert rest.endswith("not supported: gmf, dampening")
    with pytest.raises(InputError, match="unknown key 'gmf'"):
        stock_config(**own)


def test_a_rate_that_is_given_only_as_lr_is_not_replaced_by_our_default():
    with pytest.raises(InputError, match=r"^lr: .* write learning_rate$"):
        check_config({"defaults": "fedml", "lr": 0.5})


def test_fedmls_name_never_takes_the_place_of_a_plugins_in_silence(monkeypatch):
    from fedml_filterfl.core.registry import MODELS

    monkeypatch.setitem(MODELS._entries, "resnet20", object())
    with pytest.raises(InputError, match="both a plugin's and FedML's"):
        stock_config(model="resnet20", defaults="fedml")


def test_a_file_as_windows_saves_it_is_as_plainly_fedmls():
    clean = stock_config(bootstrap="x.sh")
    text = stock_file(bootstrap="x.sh").read_text().replace("0.001", "1e-3").replace("\n", "\r\n")
    for key in (*STOCK, "bootstrap"):
        text = text.replace(f" {key}:", f" {key.upper()}:")
    Path("saved.yaml").write_bytes(text.replace("sgd", "SGD").encode("utf-8-sig"))
    assert load_config("saved.yaml").document() == clean.document()


def test_every_name_that_is_served_is_translated():
    assert (fedml_defaults.DATASETS.keys(), fedml_defaults.MODELS) == (LOADERS.keys(), {*BUILDERS})
