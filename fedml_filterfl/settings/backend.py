"""Settings that say where a run happens. None of them changes its result."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from fedml_filterfl.component import Options
from fedml_filterfl.settings.types import AnyCase, Name, UserPath


class CommArgs(Options):
    """FedML's engine."""

    training_type: Annotated[Literal["simulation"], AnyCase] = "simulation"
    """FedML's platform."""
    backend: Annotated[Literal["sp"], AnyCase] = "sp"
    """FedML's transport; `sp` is one standalone process."""


class DeviceArgs(Options):
    """Processors."""

    using_gpu: Annotated[bool | Literal["auto"], AnyCase] = "auto"
    """Train on a GPU: `true`, `false`, or `auto` for where there is one."""
    gpu_id: NonNegativeInt = 0
    """Which GPU."""
    defense_device: Name = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """Where the CGANs run: `cpu`, `cuda`, `cuda:N`, or `auto` for the GPU where there is one."""


class TrackingArgs(Options):
    """Output."""

    run_dir: UserPath | None = None
    """A new or empty folder for the results. By default, a new one under `runs/`."""
    enable_tensorboard: bool = False
    """Write metrics for TensorBoard, into the run folder."""
    enable_wandb: bool = False
    """Send the metrics and settings to Weights & Biases, as the user of `wandb login`."""
    wandb_project: str = "fedml-filterfl"
    """The project there."""
    wandb_entity: str | None = None
    """The user or team there. By default, the account's own."""
    run_name: str | None = None
    """The run's name there. By default, its folder's."""


PLACEMENT_KEYS = frozenset(
    key for section in (CommArgs, DeviceArgs, TrackingArgs) for key in section.model_fields
)
"""They may change when a run is resumed, and differ between its processes."""
