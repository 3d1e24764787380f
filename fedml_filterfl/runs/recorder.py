"""Writing a run's results as they come."""

import csv
import json
import platform
import time
from collections.abc import Collection, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from fedml_filterfl import __version__
from fedml_filterfl.defenses.base import Decision
from fedml_filterfl.runs.folder import FORMAT_VERSION, RunFolder
from fedml_filterfl.runs.progress import RoundBar
from fedml_filterfl.runs.summary import measure
from fedml_filterfl.settings.config import Config
from fedml_filterfl.updates import State, Weights

STEPS = ("train", "defense", "evaluate")


def to_safetensors(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Serialise tensors from any device and memory layout."""
    plain = torch.contiguous_format
    return save(
        {k: t.detach().cpu().clone(memory_format=plain) for k, t in tensors.items()}, metadata
    )


class Recorder:
    """Appends to the CSV files each round, and completes the folder at the end."""

    def __init__(self, config: Config, folder: RunFolder, devices: Mapping[str, str]) -> None:
        self._config, self._folder, self._devices = config, folder, devices
        self._started = time.perf_counter()
        self._excluded = 0
        self._pictures: State = {}
        self._bar = RoundBar(config.settings.comm_round)
        self.say(f"{config.label} on {devices['training']}, into {folder.path}")
        for notice in config.notices:
            self.say(f"Note: {notice}")

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    def say(self, message: str) -> None:
        """Tell the user something."""
        self._bar.say(message)

    def keep_pictures(self, pictures: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        """Hold the latest pictures under each title for the report."""
        for title, (images, classes) in pictures.items():
            self._pictures |= {f"{title}/images": images, f"{title}/classes": classes}

    def record(
        self,
        round: int,
        decisions: Mapping[int, Decision],
        poisoned: Collection[int],
        metrics: Mapping[str, float] | None,
        seconds: Mapping[str, float],
    ) -> None:
        """Write one round. ``metrics`` is None if the model was not tested."""
        rows = [
            {
                "round": round,
                "client": client,
                "malicious": int(client in poisoned),
                "score": None if decision.score is None else f"{float(decision.score):.6g}",
                "excluded": int(decision.excluded),
                "suspected_class": None if decision.suspect is None else int(decision.suspect),
                "reason": _as_text(decision.reason),
            }
            for client, decision in sorted(decisions.items())
        ]
        self._append("decisions.csv", rows)
        if metrics:
            figures = {name: f"{value:.4f}" for name, value in metrics.items()}
            timings = {f"{step}_seconds": f"{seconds[step]:.3f}" for step in STEPS}
            self._append("metrics.csv", [{"round": round, "ma": "", "asr": ""} | figures | timings])
        self._excluded += sum(bool(decision.excluded) for decision in decisions.values())
        self._bar.update(round, metrics, self._excluded)

    def finish(
        self, weights: Weights, seconds: Mapping[str, float], facts: Mapping[str, object]
    ) -> None:
        """Write the model, the summary and the report."""
        from fedml_filterfl.runs.report import render_report

        folder = self._folder
        folder.write("model.safetensors", to_safetensors(weights))
        if self._pictures:
            folder.write("pictures.safetensors", to_safetensors(self._pictures))
        timings = {step: seconds[step] for step in STEPS}
        timings["total"] = time.perf_counter() - self._started
        summary = {
            "format_version": FORMAT_VERSION,
            "label": self._config.label,
            **measure(folder.table("metrics"), folder.table("decisions")),
            **facts,
            "seconds": {step: round(value, 3) for step, value in timings.items()},
            "devices": {**self._devices, "threads": torch.get_num_threads()},
            "versions": {
                "fedml_filterfl": __version__,
                "python": platform.python_version(),
                **{name: version(name) for name in ("fedml", "torch", "numpy")},
            },
        }
        folder.write("report.html", render_report(folder, summary))
        folder.write("summary.json", json.dumps(summary, indent=2, allow_nan=False) + "\n")

    def _append(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        with (self._folder.path / name).open("a", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            if file.tell() == 0:
                writer.writeheader()
            writer.writerows(rows)


def _as_text(cell: str) -> str:
    """Keep a cell on one line, and stop spreadsheets from reading it as a formula."""
    cell = " ".join(cell.split())
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell
