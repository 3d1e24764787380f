"""Settings of the federation and of honest training."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from fedml_filterfl.core.component import Options
from fedml_filterfl.settings.optimizers import OptimizerArgs
from fedml_filterfl.settings.types import AnyCase, Epochs, Several


class CommonArgs(Options):
    """The run as a whole."""

    defaults: Annotated[Literal["filterfl", "fedml"], AnyCase] = "filterfl"
    """`fedml` gives missing keys, and names, FedML's meaning. A plain FedML file implies it."""
    random_seed: int = Field(0, ge=0, lt=2**32)
    """Fixes the partition, the attackers, the sampling and all training."""
    plugins: Annotated[tuple[str, ...], Several] = ()
    """Your `.py` files, relative to the config file, or installed modules. They are run as code."""


class TrainArgs(OptimizerArgs):
    """Rounds and local training."""

    client_num_in_total: PositiveInt = 100
    """Clients in the federation; at most one for each training image."""
    client_num_per_round: PositiveInt = 10
    """Clients sampled each round."""
    client_sampling: Annotated[Literal["seeded", "fedml"], AnyCase] = "seeded"
    """`fedml` draws a round's clients as FedML does: from its number, whatever the seed."""
    client_weighting: Annotated[Literal["equal", "samples"], AnyCase] = "equal"
    """Average uploads equally, as the FilterFL paper does, or by sample count, as FedML does."""
    comm_round: PositiveInt = 100
    """Rounds. They are numbered from 1."""
    client_dropout: float = Field(0.0, ge=0, lt=1)
    """The chance that a sampled client sends nothing in that round."""
    epochs: Epochs = 2
    """Local epochs of an honest client. From a range such as `[1, 5]`, each draws its own once."""
    batch_size: PositiveInt = 64
    """Local batch size."""
    drop_last: bool = False
    """Skip an epoch's last, short batch, unless it is the client's only one."""
    batch_order: Annotated[Literal["shuffled", "fixed"], AnyCase] = "shuffled"
    """`fixed` gives a client the same batches in every epoch, as FedML does for MNIST."""
    client_optimizer: Annotated[Literal["sgd", "adam", "amsgrad"], AnyCase] = "sgd"
    """Local optimiser, new for each client and round: `sgd`, `adam`, or Adam as `amsgrad`."""
    learning_rate: PositiveFloat = 0.02
    """Local rate in round 1."""
    lr_decay: float = Field(0.998, gt=0, le=1)
    """Multiplies the honest and the attackers' rates after each round."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD momentum."""
    weight_decay: NonNegativeFloat = 0.0005
    """L2 penalty of the local optimiser."""
    mixed_precision: Annotated[Literal["bfloat16"] | None, AnyCase] = None
    """`bfloat16` for local training on hardware that has it. Defenses and tests stay in float32."""


class ValidationArgs(Options):
    """Testing."""

    frequency_of_the_test: PositiveInt = 5
    """Measure MA and ASR after every so many rounds, and after the last."""
    first_test: PositiveInt | None = None
    """The round of the first of those tests. By default, `frequency_of_the_test`."""
