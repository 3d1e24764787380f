from pathlib import Path

import pytest

from fedml_filterfl import InputError
from fedml_filterfl.data.downloads import downloads
from fedml_filterfl.studies.study import expand, study_presets
from tests.support import ROOT, command, invoke


@pytest.fixture(autouse=True)
def _no_downloads():
    with downloads(allowed=False):
        yield


STUDY = """\
base: demo
settings: {comm_round: 3}
grid:
  defense_type: [none, {defense_type: filterfl, filterfl_radius: 4}]
  random_seed: [0, 1, 2]
small:
  settings: {comm_round: 1}
  grid: {random_seed: 0}
"""


def runs_of(text, small=False, **overrides):
    Path("study.yaml").write_bytes(text.encode())
    return expand(Path("study.yaml"), Path("out"), overrides, small)


def test_every_combination_gets_a_folder_of_its_own():
    runs = runs_of(STUDY)
    cases = [(list(run.config.defenses), run.config.settings.random_seed) for run in runs]
    assert cases == [(names, seed) for names in ([], ["filterfl"]) for seed in range(3)]
    assert runs[-1].config.defenses["filterfl"].radius == 4
    assert len({run.config.settings.run_dir for run in runs + runs_of(STUDY, epochs=5)}) == 12


def test_the_small_variant_and_overrides_replace_settings_and_axes():
    assert [run.config.settings.comm_round for run in runs_of(STUDY, small=True)] == [1, 1]
    seeds = [run.config.settings.random_seed for run in runs_of(STUDY, random_seed=[7, 8])]
    assert seeds == [7, 8, 7, 8]


def test_a_study_as_people_save_it_gives_the_same_runs():
    saved = runs_of("\ufeff" + STUDY.upper().replace("\n", "\r\n"))
    assert [run.config for run in saved] == [run.config for run in runs_of(STUDY)]


def test_pretraining_comes_first_and_the_others_start_from_it():
    first, *others = runs_of(STUDY + "pretrain: {attack_type: none, comm_round: 9}")
    assert (first.config.settings.comm_round, first.config.settings.initial_model) == (9, None)
    model = first.config.settings.run_dir / "model.safetensors"
    assert {run.config.settings.initial_model for run in others} == {model}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STUDY.replace("grid:\n  d", "gird:\n  d"), "Did you mean 'grid'"),
        (STUDY.replace("[none,", "[nnoe, mediam,"), "2 problems"),
        (STUDY.replace("[0, 1, 2]", "[]"), "random_seed"),
        (f"grid: {{epochs: {list(range(200))}, batch_size: {list(range(200))}}}", "40000 runs"),
    ],
    ids=["key", "names", "empty", "huge"],
)
def test_a_bad_study_is_refused_whole(text, message):
    with pytest.raises(InputError, match=message):
        runs_of(text)


def test_shards_share_out_the_runs_and_a_dry_run_writes_nothing():
    names = [run.name for run in runs_of(STUDY)]
    listings = [
        invoke("sweep", "study.yaml", "--dry-run", "--shard", f"{i}/4") for i in (1, 2, 3, 4)
    ]
    listed = [line.split()[1] for result in listings for line in result.output.splitlines()[:-1]]
    assert sorted(listed) == sorted(names)
    assert not Path("runs").exists()
    assert invoke("sweep", "study.yaml", "--shard", "0/4").exit_code == 2


def test_every_table_of_the_paper_has_a_study():
    assert {f"table{number}" for number in range(2, 19)} <= study_presets().keys()


@pytest.mark.parametrize("name", study_presets())
def test_shipped_studies_expand_and_use_all_their_published_figures(name):
    path = study_presets()[name]
    runs = expand(path, Path("out"), {"random_seed": 0})
    assert runs
    if name.startswith("table"):
        rows = path.with_suffix(".csv").read_text().splitlines()[1:]
        assert len({id(run.published) for run in runs if run.published}) == len(rows)
        small = expand(path, Path("out"), {}, small=True)
        assert max(run.config.settings.comm_round for run in small) <= 50


def test_the_example_study_expands():
    # In a process of its own, as it registers a defense.
    result = command("filterfl", "sweep", ROOT / "examples/my_study.yaml", "--dry-run")
    assert "24 runs" in result.stdout, result.stderr
