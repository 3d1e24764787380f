from importlib.util import find_spec
from pathlib import Path

import pytest

from fedml_filterfl import InputError, load_config
from fedml_filterfl.settings import files
from fedml_filterfl.settings.config import check_config
from tests.support import command

CLEAN = """\
data_args:
  dataset: digits
train_args:
  learning_rate: 0.001
  comm_round: 3
attack_args:
  enable_attack: true
  attack_type: badnets
defense_args:
  defense_type: filterfl
  filterfl_radius: 6
"""


def load(tmp_path, content, *overrides):
    path = tmp_path / "é c.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(path, overrides)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", '"0.001"'),
        CLEAN.replace("true", "True"),
        CLEAN.replace("true", "yes"),
        CLEAN.upper(),
        "---\n# é\n" + CLEAN + "tracking_args:\n",
    ],
)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no settings"),
        ("- 1\n", "holds no settings"),
        ("train_args:\n\tepochs: 1\n", "spaces, not tabs"),
        ("train_args: {epochs: 1, epochs: 2}", "duplicate key"),
        ("a_args: {epochs: 1}\nb_args: {epochs: 2}", "epochs is set twice"),
        ("train_args: {epochs: true}", "epochs: must be a number"),
        ("train_args: {learning_rate: .nan}", "learning_rate"),
        ("train_args: {epochs: !!python/object/apply:os.getpid []}", "cannot read"),
        ("train_args: {client_num_per_round: 101}", "more than client_num_in_total"),
        ("train_args: {federated_optimizer: FedNova}", "FedAvg"),
        ("dp_args: {enable_dp: true}", "enable_dp"),
        ("#" * (2**20 + 1), "1 MiB"),
        ("# é\nepochs: 1".encode("latin-1"), "cannot read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_files_are_refused_by_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


def test_all_problems_come_at_once_with_the_nearest_names():
    values = {
        "comm_rounds": 5,
        "epochs": 0,
        "dataset": "mnst",
        "defense_type": "filterfl",
        "filterfl_histroy": 3,
        "filterfl_radius": -1,
        "attack_type": "badnet",
    }
    with pytest.raises(InputError) as caught:
        check_config(values)
    assert len(caught.value.problems) == 6
    for near in ("comm_round", "mnist", "badnets", "filterfl_history"):
        assert f"Did you mean '{near}'?" in str(caught.value)


@pytest.mark.parametrize(
    ("values", "causes"),
    [
        ({"backend": "TRPC", "training_type": "cross_silo", "rank": 1}, ["backend"]),
        ({"backend": "GRPC", "defense_type": "slsgd", "alpha": 0.5}, ["training_type"]),
        (
            {"backend": "GRPC", "dataset": "mnst", "epochs": 0},
            ["epochs", "training_type", "dataset"],
        ),
        ({"client_num_in_total": "many", "client_num_per_round": 200}, ["client_num_in_total"]),
        ({"defense_type": "slsdg", "alpha": 0.5, "slsdg_trim": 1}, ["defense_type"]),
        ({"defense_type": "dp", "sigma": 0.5}, ["defense_type"]),
        ({"attack_type": "badnet", "badnet_size": 3}, ["attack_type"]),
        (
            {"attack_type": "badnets", "attack_start_round": 150, "comm_round": "2OO"},
            ["comm_round"],
        ),
        (
            {"attack_type": "byzantine", "defense_type": "krum", "byzantine_client_num": "two"},
            ["byzantine_client_num"],
        ),
        ({"attack_type": "byzantine", "attack_mode": "zeros"}, ["attack_mode"]),
        ({"plugins": "gone.py", "model": "mine", "epochs": 0}, ["plugins", "epochs"]),
        ({"defaults": "stock", "dataset": "femnist", "wd": 0}, ["defaults"]),
        ({"defense_type": "median,krum", "epochs": 0}, ["epochs", "defense_type"]),
        (
            {"attack_type": "badnets", "attack_start_round": 150, "epochs": 0},
            ["epochs", "attack_start_round"],
        ),
    ],
)
def test_no_problem_is_the_echo_of_another_or_hidden_by_it(values, causes):
    with pytest.raises(InputError) as caught:
        check_config(values)
    assert [problem.split()[0].rstrip(":") for problem in caught.value.problems] == causes


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ("run mnist comm_rond=1", "Did you mean 'comm_round'"),
        ("run mnist filterf_radius=1", "Did you mean 'filterfl_radius'"),
        ("run mnist defense_type=krun,flame", "Did you mean 'krum'"),
        ("run mnist attack_training=pdg epochs=0", "2 problems"),
        ("list settings studies presets", "comm_round"),
        ("list nothing", "nothing is called"),
    ],
)
def test_wrong_names_and_shared_keys_are_told_without_pytorch(words, answer):
    script = (
        "import sys; sys.modules['torch'] = None; import fedml_filterfl.__main__ as m; m.main()"
    )
    result = command("python", "-c", script, *words.split())
    assert answer in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


def test_overrides_use_bare_keys_and_the_keys_types(tmp_path):
    config = load(tmp_path, CLEAN, "comm_round=7", "filterfl_radius=1e1", "run_dir=2024")
    assert config.settings.comm_round == 7
    assert config.defenses["filterfl"].radius == 10
    assert config.settings.run_dir == tmp_path / "2024"
    with pytest.raises(InputError, match="key=value"):
        load(tmp_path, CLEAN, "comm_round", "7")


def test_a_defense_is_on_when_named_and_off_when_switched_off(tmp_path):
    assert not check_config({}).defenses
    assert not check_config({}).settings.enable_attack
    assert list(check_config({"enable_defense": True}).defenses) == ["filterfl"]
    off = CLEAN + "  enable_defense: false\n"
    assert not load(tmp_path, off).defenses
    assert list(load(tmp_path, off, "defense_type=ideal").defenses) == ["ideal"]
    assert not load(tmp_path, CLEAN, "defense_type=None").defenses
    assert not load(tmp_path, CLEAN, "enable_defense=false").defenses


def test_the_config_that_ships_with_fedml_is_accepted():
    stock = Path(find_spec("fedml").origin).parent / "config/simulation_sp/fedml_config.yaml"
    config = load_config(stock)
    assert (config.settings.model, config.settings.client_num_in_total) == ("fedml:lr", 1000)
    assert not config.settings.enable_attack
    assert any("using_mlops" in notice for notice in config.notices)
    assert "ee0b5f" not in files.dump_yaml(config.document())  # its wandb_key


@pytest.mark.parametrize("preset", files.presets())
def test_a_resolved_preset_reads_back_as_itself(tmp_path, preset):
    document = load_config(preset).document()
    assert load(tmp_path, files.dump_yaml(document)).document() == document


@pytest.mark.parametrize("level", ["[{}]", "{{<<: [{}]}}"], ids=["aliases", "merge keys"])
def test_a_file_that_expands_beyond_reason_is_refused_at_once(tmp_path, level):
    text = "{a: 1}"
    for depth in range(10):
        text = level.format(", ".join([f"&n{depth} {text}", *[f"*n{depth}"] * 8]))
    (tmp_path / "bomb.yaml").write_text(f"attack_type: {text}")
    (tmp_path / "loop.yaml").write_text("attack_type: &a [*a]")
    for arguments in (["bomb.yaml"], ["loop.yaml"], ["demo", [f"attack_type=[{text}]"]]):
        with pytest.raises(InputError, match="aliases expand"):
            load_config(*arguments)


def test_ordinary_aliases_and_merge_keys_work(tmp_path):
    text = "train_args: &t {epochs: &e 3}\nattack_args: {<<: *t, attack_epochs: *e}"
    (tmp_path / "plain.yaml").write_text(text)
    settings = load_config("plain.yaml").settings
    assert (settings.epochs, settings.attack_epochs) == (3, 3)
