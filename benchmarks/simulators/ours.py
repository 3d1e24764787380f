"""This package, as ``filterfl run`` runs it: on FedML's engine, with records and checkpoints."""

import sys
import tempfile

from job import JOB, Clock

from fedml_filterfl import load_config, run
from fedml_filterfl.runs.recorder import Recorder

clock, record = Clock(), Recorder.record


def timed(self, round, decisions, poisoned, metrics, seconds) -> None:
    """Record a round, and tell the clock."""
    record(self, round, decisions, poisoned, metrics, seconds)
    clock.round_ended(lambda: metrics["ma"])


Recorder.record = timed
overrides = dict(word.split("=") for word in sys.argv[1:])
run(load_config("mnist", JOB["settings"] | overrides | {"run_dir": tempfile.mkdtemp(dir=".")}))
