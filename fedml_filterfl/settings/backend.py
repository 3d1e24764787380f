"""Settings that say where a run happens. None of them changes its result."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from fedml_filterfl.core.component import Options
from fedml_filterfl.settings.types import AnyCase, Name, UserPath

BACKENDS = {
    "simulation": ("sp", "MPI"),
    "cross_silo": ("MPI", "GRPC", "MQTT_S3"),
    "cross_device": ("MQTT_S3_MNN",),
}
_AS_FEDML_SPELLS = BeforeValidator(
    lambda value: "sp" if (name := str(value).strip().upper()) == "SP" else name
)


class CommArgs(Options):
    """FedML's engine."""

    training_type: Annotated[Literal["simulation", "cross_silo", "cross_device"], AnyCase] = (
        "simulation"
    )
    """FedML's platform."""
    backend: Annotated[Literal["sp", "MPI", "GRPC", "MQTT_S3", "MQTT_S3_MNN"], _AS_FEDML_SPELLS] = (
        "sp"
    )
    """FedML's transport; `sp` is one standalone process."""
    worker_num: PositiveInt | None = None
    """Processes that play the clients. By default, one for each GPU, or for each core up to 8."""
    rank: NonNegativeInt | None = None
    """Over gRPC or MQTT_S3, be only the server (0) or one silo. By default, all start here."""
    role: Annotated[Literal["server", "client"] | None, AnyCase] = None
    """FedML's word for that. It must agree with `rank`."""
    grpc_ipconfig_path: UserPath | None = None
    """FedML's CSV table of each rank's address. By default, all listen on loopback."""
    grpc_base_port: int = Field(8890, gt=0, lt=2**16)
    """Without that table, a process that is given a rank listens on this port plus the rank."""
    start_timeout: PositiveFloat = 900
    """Seconds to wait for the other processes to start."""
    round_timeout: PositiveFloat = 3600
    """Seconds to wait for a round's uploads from other processes."""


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
    record_uploads: bool = False
    """Store each round's global model and uploads in the run folder, for `filterfl replay`."""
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
