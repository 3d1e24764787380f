"""The tables that commands print."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from fedml_filterfl.catalogue import catalogue
from fedml_filterfl.errors import InputError, suggest
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.runs.progress import percent


def show_results(folders: Sequence[RunFolder]) -> None:
    """Print finished runs side by side, and where their reports are."""
    console = Console(markup=False, highlight=False)
    from fedml_filterfl.runs.summary import still_moving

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
    ):
        if any(key in summary for summary in summaries):
            table.add_row(title, *(percent(summary.get(key)) for summary in summaries))
    table.add_row("Seconds", *(f"{summary['seconds']['total']:.1f}" for summary in summaries))
    console.print(table)
    for folder, summary in zip(folders, summaries, strict=True):
        for caution in summary["cautions"]:
            console.print(f"Note: {caution}", soft_wrap=True)
        console.print(f"Report: {folder.path / 'report.html'}", soft_wrap=True)


def show_catalogue(names: Sequence[str]) -> None:
    """Print the kinds or the entries named, or everything."""
    console = Console(markup=False, highlight=False)
    kinds = catalogue()
    wanted = {name.lower() for name in names}
    valid = {*kinds, *(entry.name for entries in kinds.values() for entry in entries)}
    if unknown := sorted(wanted - valid):
        raise InputError(*(f"nothing is called '{n}'.{suggest(n, valid)}" for n in unknown))
    for kind, entries in kinds.items():
        table = Table(box=None, title=kind.capitalize(), title_justify="left", show_header=False)
        table.add_column(no_wrap=True)
        table.add_column(overflow="fold")
        for entry in entries:
            if not wanted or wanted & {kind, entry.name}:
                table.add_row(entry.name, entry.about, style="bold")
                for key, default, description in entry.settings:
                    table.add_row(f"  {key}: {default}", description)
        if table.row_count:
            console.print(table, "")
