"""``filterfl inspect``: FilterFL on saved client models."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedml_filterfl.commands.base import FOLDER, Command
from fedml_filterfl.core.errors import InputError

if TYPE_CHECKING:
    from fedml_filterfl.defenses.filterfl.library import Filter, Outcome

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("inspect", cls=Command)
@click.argument("previous", type=FILE)
@click.argument("uploads", nargs=-1, required=True, type=FILE, metavar="UPLOAD...")
@click.option(
    "--config", default="mnist", help="Config, run folder or preset that names the model."
)
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a setting.")
@click.option("--shape", type=(int, int, int), metavar="C H W", help="Input shape; loads no data.")
@click.option("--classes", type=click.IntRange(2), help="With --shape: the number of classes.")
@click.option("--mean", type=float, multiple=True, help="With --shape: once, or for each channel.")
@click.option("--std", type=float, multiple=True, help="With --shape: likewise.")
@click.option("--out", type=FOLDER, help="A new folder for the findings.")
def command(
    previous: Path,
    uploads: tuple[Path, ...],
    config: str,
    overrides: tuple[str, ...],
    out: Path | None,
    **inputs: Any,
) -> None:
    """Find backdoored models among safetensors files.

    PREVIOUS is the global model that every UPLOAD was trained from. The input's shape and
    normalisation come from the config's data set, or from --shape, --classes, --mean and --std.
    """
    from rich.console import Console

    from fedml_filterfl.models.weights import read_weights
    from fedml_filterfl.runs.folder import check_vacant

    if any(inputs.values()) and not all(inputs.values()):
        raise InputError("--shape, --classes, --mean and --std go together")
    if len({path.resolve() for path in (previous, *uploads)}) <= len(uploads):
        raise InputError("a file is named twice, which would distort the comparison of uploads")
    check_vacant(out)
    weights = [read_weights(path) for path in (previous, *uploads)]
    outcome = _build_filter(config, overrides, **inputs)(weights[0], weights[1:])
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for path, decision in zip(uploads, outcome.decisions, strict=True):
        if decision.score is None:
            finding = f"unusable ({decision.reason})"
        elif decision.excluded:
            finding = f"BACKDOORED towards class {decision.suspect} (score {decision.score:.1f})"
        else:
            finding = f"no backdoor found (score {decision.score:.1f})"
        console.print(f"{path}: {finding}")
    if out:
        _save(outcome, uploads, out)
        console.print(f"Findings and triggers: {out}")


def _build_filter(
    source: str, overrides: Sequence[str], shape: Any, classes: int, mean: Any, std: Any
) -> Filter:
    from fedml_filterfl.core.devices import defense_device
    from fedml_filterfl.data.loading import load_data
    from fedml_filterfl.defenses.filterfl.library import Filter
    from fedml_filterfl.learning.task import build_network
    from fedml_filterfl.settings.config import load_config

    config = load_config(source, [*overrides, "defense_type=filterfl", "attack_type=none"])
    settings = config.settings
    if not shape:
        data, _ = load_data(settings)
        shape, classes, mean, std = data.shape, data.classes, data.mean, data.std
    return Filter(
        build_network(shape, classes, settings),
        shape,
        mean=mean,
        std=std,
        device=defense_device(settings.defense_device, settings.gpu_id),
        seed=settings.random_seed,
        **config.defenses["filterfl"].model_dump(),
    )


def _save(outcome: Outcome, uploads: Sequence[Path], out: Path) -> None:
    """Write ``findings.json``, and each backdoored upload's trigger as a picture and a tensor."""
    import json
    from dataclasses import asdict

    from safetensors.torch import save_file

    from fedml_filterfl.defenses.filterfl.probe import picture
    from fedml_filterfl.runs.report import as_image

    findings, triggers = [], {}
    try:
        out.mkdir(parents=True, exist_ok=True)
        for index, (path, decision, trigger) in enumerate(
            zip(uploads, outcome.decisions, outcome.triggers, strict=True)
        ):
            name = f"trigger-{index}" if decision.excluded and trigger is not None else None
            findings.append({"file": str(path), **asdict(decision), "trigger": name})
            if name and trigger is not None:
                triggers[name] = trigger.contiguous().clone()
                enlarged = picture(trigger[None])[0].repeat_interleave(8, 1).repeat_interleave(8, 2)
                as_image(enlarged.numpy()).save(out / f"{name}.png")
        save_file(triggers, out / "triggers.safetensors")
        (out / "findings.json").write_text(json.dumps(findings, indent=2) + "\n")
    except OSError as error:
        raise InputError(f"cannot write the findings: {error}") from error
