"""Sending metrics to TensorBoard and to Weights & Biases, only when the config asks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.settings import files

if TYPE_CHECKING:
    from fedml_filterfl.settings.config import Config

Log = Callable[[int, Mapping[str, float]], None]


@contextmanager
def tracking(config: Config, folder: Path, first_round: int = 1) -> Iterator[Log]:
    """Yield a function that takes a round and its metrics."""
    with ExitStack() as stack:
        logs = []
        if config.settings.enable_tensorboard:
            logs.append(stack.enter_context(_tensorboard(folder, first_round)))
        if config.settings.enable_wandb:
            logs.append(stack.enter_context(_wandb(config, folder)))

        def log(round: int, metrics: Mapping[str, float]) -> None:
            for each in logs:
                each(round, metrics)

        yield log


@contextmanager
def _tensorboard(folder: Path, first_round: int) -> Iterator[Log]:
    from tensorboardX import SummaryWriter

    # purge_step hides the rounds that a resumed run plays again.
    with SummaryWriter(
        str(folder / "tensorboard"), purge_step=first_round, flush_secs=10
    ) as writer:

        def log(round: int, metrics: Mapping[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, round)

        yield log


@contextmanager
def _wandb(config: Config, folder: Path) -> Iterator[Log]:
    import wandb

    settings = config.settings
    try:
        run: Any = wandb.init(
            project=settings.wandb_project,
            entity=settings.wandb_entity,
            name=settings.run_name or folder.name,
            config=files.flatten(config.document()),
            dir=str(folder),
            settings=wandb.Settings(console="off", silent=True),
        )
    except Exception as error:  # wandb wraps some of its failures in a plain Exception
        raise InputError(f"enable_wandb: Weights & Biases did not start: {error}") from error
    with run:
        yield lambda round, metrics: run.log(dict(metrics), step=round)
