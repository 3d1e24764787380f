"""What the terminal shows while a run goes."""

from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn


def percent(value: float | None) -> str:
    """Format a figure in per cent; a dash stands for one that does not apply."""
    return "–" if value is None else f"{value:.2f} %"


class RoundBar:
    """A progress bar on a terminal. In a log file, a line for each tested round."""

    def __init__(self, rounds: int, played: int = 0) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._progress = Progress(
            TextColumn("round {task.completed}/{task.total}"),
            BarColumn(bar_width=16),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            speed_estimate_period=3600,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("", total=rounds, completed=played)
        self._latest: Mapping[str, float] = {}
        self._progress.start()

    def say(self, message: str) -> None:
        """Print a line above the bar."""
        self._console.print(message)

    def update(self, round: int, metrics: Mapping[str, float] | None, excluded: int) -> None:
        """Show a finished round, with the uploads excluded so far."""
        self._latest = metrics or self._latest
        ma, asr = (percent(self._latest.get(name)) for name in ("ma", "asr"))
        status = f"MA {ma}  ASR {asr}  excluded {excluded}"
        self._progress.update(self._task, completed=round, description=status)
        if metrics and self._progress.disable:
            task = self._progress.tasks[0]
            left = TimeRemainingColumn().render(task)
            self.say(f"round {round}/{task.total}  {status}  {left} left")

    def close(self) -> None:
        """Leave the bar as it stands."""
        self._progress.stop()
