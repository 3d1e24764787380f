"""The table of results that a finished run prints."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.runs.progress import percent
from fedml_filterfl.runs.summary import still_moving


def show_results(folders: Sequence[RunFolder]) -> None:
    """Print finished runs side by side, and where their reports are."""
    console = Console(markup=False, highlight=False)
    summaries = [folder.results() for folder in folders]
    final = [("final_ma", "MA of the final model"), ("final_asr", "ASR of the final model")]
    table = Table("", box=box.SIMPLE_HEAD)
    for summary in summaries:
        table.add_column(summary["label"], justify="right", overflow="fold")
    for key, title in (
        ("ma", "Accuracy (MA)"),
        ("asr", "Attack success (ASR)"),
        *final * any(map(still_moving, summaries)),
        ("asr_after_shot", "ASR after the shot"),
        ("asr_floor", "ASR with no backdoor"),
        ("far", "Poisoned accepted"),
        ("frr", "Honest rejected"),
        ("auc", "AUC of the score"),
        ("tpr_at_1", "Caught at 1 % false alarms"),
    ):
        if any(summary.get(key) is not None for summary in summaries):
            table.add_row(title, *(percent(summary.get(key)) for summary in summaries))
    table.add_row("Seconds", *(f"{summary['seconds']['total']:.1f}" for summary in summaries))
    console.print(table)
    for folder, summary in zip(folders, summaries, strict=True):
        for caution in summary["cautions"]:
            console.print(f"Note: {caution}", soft_wrap=True)
        console.print(f"Report: {folder.path / 'report.html'}", soft_wrap=True)
