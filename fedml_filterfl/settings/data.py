"""Settings of the data and the model."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from fedml_filterfl.core.component import Options
from fedml_filterfl.settings.types import AnyCase, Fraction, Name, UserPath


class DataArgs(Options):
    """The data set, and how the clients share it."""

    dataset: Name = "mnist"
    """A name from `filterfl list`."""
    data_cache_dir: UserPath = Field(Path("data"), validate_default=True)
    """The folder that holds the data set's files, or a torchvision root. It may be read-only."""
    partition_method: Annotated[Literal["hetero", "homo"], AnyCase] = "hetero"
    """`hetero` shares each class by a Dirichlet draw; `homo` is IID."""
    partition_alpha: PositiveFloat = 0.5
    """The Dirichlet concentration. Smaller is more skewed."""
    partition_top_up: Annotated[Literal["same_class", "any_class"], AnyCase] = "same_class"
    """What fills a client up to 10 images. `any_class`, as before 0.5, lessens a strong skew."""
    feature_skew: Fraction = 0.0
    """Share of the clients whose images have a colour cast, blur and noise of their own."""
    image_size: int | None = Field(None, ge=4, le=512)
    """Resize all images to squares of this side. By default, the data set's own size."""
    augmentation: Annotated[Literal["auto", "none", "crop", "crop_flip"], AnyCase] = "auto"
    """A random shift of up to 4 pixels, and mirroring. `auto` is the data set's own choice."""
    cutout: int = Field(0, ge=0, le=512)
    """Then fill a random square of this side with the mean colour, before any trigger."""
    normalisation: Annotated[Literal["auto", "fedml"], AnyCase] = "auto"
    """`fedml` gives the model the values that FedML's loader would, for a `fedml:` data set."""


class ModelArgs(Options):
    """The network."""

    model: Name = "cnn"
    """A name from `filterfl list`."""
    model_width: PositiveInt | None = Field(None, le=1024)
    """Channels of the first layer; the others scale with it. By default, the model's own."""
    model_norm: Annotated[Literal["auto", "group"], AnyCase] = "auto"
    """`group` puts GroupNorm in the place of the model's BatchNorm layers, as LDP needs."""
    initial_model: UserPath | None = None
    """A `model.safetensors` to start from, in place of random weights."""
