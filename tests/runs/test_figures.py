"""The figures of a run say what happened."""

import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedml_filterfl import ImageData, InputError, register_dataset, register_model, run
from tests.support import invoke, play_round, tiny_config, tiny_experiment, tiny_file


def test_a_headline_far_from_the_final_model_shows_both():
    words = ["comm_round=6", "frequency_of_the_test=1", "defense_type=none", "run_dir=out"]
    shown = invoke("run", "demo", "attack_type=none", *words).stdout
    final = float(Path("out/metrics.csv").read_text().splitlines()[-1].split(",")[1])
    assert f"{final:.2f}" in shown.partition("MA of the final model")[2].splitlines()[0]
    assert "still moving" in shown
    assert "final MA" in invoke("report", "out").stdout


def test_screened_uploads_are_not_the_defenses_catch():
    values = {"attack_type": "badnets", "attack_learning_rate": 1e30, "attack_per_round": 1}
    summary = run(tiny_config(defense_type="median", **values)).summary()
    assert (summary["far"], summary["uploads"]["poisoned_screened"]) == (None, 2)
    assert any(c.startswith("2 of 2 poisoned uploads were malformed") for c in summary["cautions"])


@pytest.mark.parametrize("white", [1.0, 0.5])
def test_a_trigger_that_leaves_images_as_they_were_is_refused_or_reported(white):
    @register_dataset("pale")
    def pale(settings):
        images = (
            (torch.arange(200) % 10 < 10 * white).float().view(-1, 1, 1, 1).repeat(1, 3, 12, 12)
        )
        return ImageData(images, torch.arange(200) // 50, images, torch.arange(200) // 50)

    config = tiny_config(dataset="pale", attack_type="badnets", comm_round=1)
    if white == 1:
        with pytest.raises(InputError, match="changes no pixel"):
            run(config)
    else:
        assert "in 50% of the test images" in " ".join(run(config).summary()["cautions"])


@pytest.mark.parametrize("attack", ["badnets", "byzantine", "f3ba", "label_flipping"])
def test_placebo_attackers_train_on_clean_images(attack):
    same_recipe = {"attack_epochs": 1, "attack_learning_rate": 0.02, "attack_anneal": False}
    placebo = run(tiny_config(attack_type=attack, attack_poison_rate=0, **same_recipe))
    summary = placebo.summary()
    assert (summary["uploads"]["poisoned"], summary["far"]) == (0, None)
    assert any("placebo" in caution for caution in summary["cautions"])
    if attack != "f3ba":  # which passes each batch through BatchNorm twice
        clean = run(tiny_config())
        torch.testing.assert_close(
            *(load_file(f.path / "model.safetensors") for f in (placebo, clean))
        )


@pytest.mark.parametrize(
    "values",
    [
        {"defense_type": "rlr", "rlr_threshold": 0, "rlr_rate": 0.1},
        {"defense_type": "slsgd", "slsgd_trim": 0, "slsgd_rate": 0.25},
    ],
)
def test_auto_replaces_the_model_at_any_server_rate(values):
    def after_shot(**defense):
        shot = {"attack_type": "model_replacement", "comm_round": 1, "attack_epochs": 1}
        experiment = tiny_experiment(**shot, **defense, attack_learning_rate=1e-3, momentum=0)
        with experiment.serve() as (server, _):

            def others_idle(uploads):
                pairs = zip(uploads, server.assignments, strict=True)
                return [u if a.coalition else replace(u, weights=server.weights) for u, a in pairs]

            play_round(experiment, server, others_idle)
        return {
            name: t for name, t in server.weights.items() if "_var" not in name
        }  # kept positive

    torch.testing.assert_close(after_shot(**values), after_shot())


def test_the_table_has_each_uploads_weight():
    table = run(tiny_config(defense_type="multikrum", comm_round=1)).table("decisions")
    assert sorted(table.weight) == [0] + [0.2] * 5


def test_a_librarys_warning_stays_off_the_terminal_and_the_users_own_does_not(tmp_path):
    @register_model("warning")
    def warning(shape, classes, settings):
        warnings.warn_explicit("from a library", UserWarning, torch.__file__, 1)
        warnings.warn("from the user", stacklevel=1)
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(432, classes))

    with pytest.warns() as heard:
        assert invoke("run", tiny_file(tmp_path, model="warning")).exit_code == 0
    assert {str(each.message) for each in heard} == {"from the user"}
