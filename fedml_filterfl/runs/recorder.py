"""Writing a run's results as they come."""

import csv
import io
import json
import platform
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import distributions
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from fedml_filterfl import __version__
from fedml_filterfl.core.updates import State, Weights, nest, unnest
from fedml_filterfl.defenses.base import Decision
from fedml_filterfl.runs.cells import as_text
from fedml_filterfl.runs.checkpoint import Checkpoint, Checkpoints
from fedml_filterfl.runs.folder import FORMAT_VERSION, RunFolder
from fedml_filterfl.runs.identity import Identity
from fedml_filterfl.runs.progress import RoundBar
from fedml_filterfl.runs.recording import RecordedRound, Recording
from fedml_filterfl.runs.summary import cautions_on, measure
from fedml_filterfl.runs.tracking import tracking
from fedml_filterfl.settings.config import Config

STEPS = ("train", "defense", "evaluate")
TABLES = ("metrics.csv", "decisions.csv")
DECISION_COLUMNS = (
    "round",
    "client",
    "malicious",
    "score",
    "excluded",
    "suspected_class",
    "reason",
    "weight",
)


def to_safetensors(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Serialise tensors from any device and memory layout."""
    plain = torch.contiguous_format
    return save(
        {k: t.detach().cpu().clone(memory_format=plain) for k, t in tensors.items()}, metadata
    )


def _weight(decision: Decision) -> str | None:
    if decision.weight is None:
        return "0" if decision.excluded else None
    return f"{float(decision.weight):.6g}"


class Recorder:
    """Appends to the CSV files each round, and completes the folder at the end."""

    def __init__(
        self,
        config: Config,
        identity: Identity,
        folder: RunFolder,
        devices: Mapping[str, str],
        checkpoints: Checkpoints | None = None,
        resumed: Checkpoint | None = None,
    ) -> None:
        """Put the folder back as it was at ``resumed``, or with None as before round 1."""
        self._identity, home = identity, config.settings.run_dir or folder.path
        self._config, self._folder, self._devices = config, folder, devices
        self._started = time.perf_counter()
        self._rounds = config.settings.comm_round
        self._excluded = 0
        self._pictures: State = {}
        self._checkpoints = checkpoints
        self._tables = {name: bytearray() for name in TABLES}
        self._keep: Callable[[RecordedRound], None] | None = None
        if resumed:
            self._restore(resumed)
        else:
            self._tables["decisions.csv"] += ",".join(DECISION_COLUMNS).encode() + b"\n"
        folder.begin(config, identity)
        for name, content in self._tables.items():
            if content:
                folder.write(name, bytes(content))
            else:
                (folder.path / name).unlink(missing_ok=True)
        played = resumed.facts["round"] if resumed else 0
        self._open = ExitStack()
        self._log = self._open.enter_context(tracking(config, home, played + 1))
        self._bar = RoundBar(self._rounds, played)
        self._open.callback(self._bar.close)
        self.say(f"{config.label} on {devices['training']}, into {home}")
        if resumed:
            self.say(f"Resuming after round {played}")
        for notice in config.notices:
            self.say(f"Note: {notice}")

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._open.__exit__(*exception)

    def say(self, message: str) -> None:
        """Tell the user something."""
        self._bar.say(message)

    def describe_clients(self, label_counts: Tensor, malicious: Collection[int]) -> None:
        """Write who is malicious and each client's images of each class, if those are known."""
        if label_counts.numel():
            header = ["client", "malicious", *(f"class_{c}" for c in range(label_counts.shape[1]))]
            rows = [[c, int(c in malicious), *n] for c, n in enumerate(label_counts.tolist())]
            lines = (",".join(map(str, row)) + "\n" for row in rows)
            self._folder.write("clients.csv", ",".join(header) + "\n" + "".join(lines))

    def record_uploads(self, recording: Recording, source: Recording | None = None) -> None:
        """From now on store every round, less what it shares with that of ``source``."""
        self._keep = partial(recording.write, source=source)

    def keep_uploads(self, round: Callable[[], RecordedRound]) -> None:
        """Store a round, if that was asked for."""
        if self._keep:
            self._keep(round())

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
                "reason": as_text(decision.reason),
                "weight": _weight(decision),
            }
            for client, decision in sorted(decisions.items())
        ]
        if rows:
            self._append("decisions.csv", rows)
        if metrics:
            figures = {name: f"{value:.4f}" for name, value in metrics.items()}
            timings = {f"{step}_seconds": f"{seconds[step]:.3f}" for step in STEPS}
            self._append("metrics.csv", [{"round": round, "ma": "", "asr": ""} | figures | timings])
            self._log(round, metrics)
        self._excluded += sum(bool(decision.excluded) for decision in decisions.values())
        self._bar.update(round, metrics, self._excluded)

    def checkpoint(self, server: Callable[[], Checkpoint], last: bool) -> None:
        """Save the server's state and the results so far, if it is time or the ``last`` round."""
        if self._checkpoints and (last or self._checkpoints.due):
            state = server()
            tables = {n: torch.tensor(np.frombuffer(t, np.uint8)) for n, t in self._tables.items()}
            facts = {"excluded": self._excluded, "elapsed": time.perf_counter() - self._started}
            tensors = state.tensors | nest("tables", tables) | nest("pictures", self._pictures)
            self._checkpoints.save(Checkpoint(tensors, state.facts | facts))

    def finish(
        self,
        weights: Weights | None,
        seconds: Mapping[str, float],
        facts: Mapping[str, object],
        cautions: Sequence[str],
    ) -> None:
        """Write the model, the summary and the report. A replay has no ``weights``."""
        from fedml_filterfl.runs.report import render_report

        folder = self._folder
        if weights:
            folder.write("model.safetensors", to_safetensors(weights))
        if self._pictures:
            folder.write("pictures.safetensors", to_safetensors(self._pictures))
        timings = {step: seconds[step] for step in STEPS}
        timings["total"] = time.perf_counter() - self._started
        figures = measure(folder.table("metrics") if weights else None, folder.table("decisions"))
        summary = {
            "format_version": FORMAT_VERSION,
            "label": self._config.label,
            "rounds": self._rounds,
            **figures,
            **facts,
            "cautions": [*cautions, *cautions_on(figures), *self._identity.cautions()],
            "seconds": {step: round(value, 3) for step, value in timings.items()},
            "devices": {**self._devices, "threads": torch.get_num_threads()},
            "versions": {
                "fedml_filterfl": __version__,
                "python": platform.python_version(),
                **{
                    n: d.version
                    for n in ("fedml", "torch", "numpy")
                    for d in [*distributions(name=n)][:1]
                },
            },
        }
        folder.write("report.html", render_report(folder, summary))
        folder.write("summary.json", json.dumps(summary, indent=2, allow_nan=False) + "\n")

    def _append(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
        if not self._tables[name]:
            writer.writeheader()
        writer.writerows(rows)
        self._folder.append(name, text.getvalue())
        self._tables[name] += text.getvalue().encode()

    def _restore(self, checkpoint: Checkpoint) -> None:
        facts = checkpoint.facts
        self._started -= facts["elapsed"]
        self._excluded = facts["excluded"]
        self._pictures = unnest("pictures", checkpoint.tensors)
        for name, content in unnest("tables", checkpoint.tensors).items():
            self._tables[name] += content.numpy().tobytes()
        header, *rows = self._tables["decisions.csv"].splitlines()
        if not header.endswith(b",weight"):  # format 1
            lines = [header + b",weight\n", *(row + b",\n" for row in rows)]
            self._tables["decisions.csv"] = bytearray().join(lines)
        if not facts["test_was_due"] and facts["round"] == facts["rounds"] < self._rounds:
            # That round was tested only for being the last, which it no longer is.
            lines = self._tables["metrics.csv"].splitlines(keepends=True)
            self._tables["metrics.csv"] = bytearray().join(lines[:-1])
