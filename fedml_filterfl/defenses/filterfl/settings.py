"""Every number of FilterFL that was set by hand."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedml_filterfl.core.component import Options
from fedml_filterfl.settings.types import Fraction


class FilterSettings(Options):
    """One set of defaults serves every data set and attack."""

    false_alarm_rate: float = Field(0.005, gt=0, le=0.25)
    """The share of honest uploads that you accept to lose. It sets the threshold."""
    e1: NonNegativeInt = 12
    """Training steps of CGAN-1."""
    e2: NonNegativeInt = 15
    """Training steps of CGAN-2."""
    gamma1: Fraction = 0.75
    """γ₁ of the paper's Equation 2."""
    generator_rate: PositiveFloat = 3e-3
    """Adam's learning rate for both generators."""
    samples: PositiveInt = 10
    """Most samples that a trigger is tried on, classes searched, and uploads compared with."""
    radius: PositiveFloat = 3.0
    """Largest L2 norm of a trigger, with pixels in [0, 1]."""
    penalty: NonNegativeFloat = 0.5
    """Weight of the demand that a trigger leave the previous model alone."""
    sharpen_steps: NonNegativeInt = 8
    """Ascent steps that fit the triggers to each upload."""
    history: int = Field(80, ge=0, le=1000)
    """Uploads that are compared, counting the round's own."""
    width: int = Field(64, ge=2, le=256)
    """A layer's inputs are sketched to so many dimensions, and a whole update to its square."""
    ridge: float = Field(1e-3, ge=1e-5)
    """Added to the reference for novelty, as a share of its mean eigenvalue."""
    trusted: float = Field(0.6, gt=0, lt=1)
    """The share of the uploads taken to be honest. With fewer accepted, the step is shorter."""
    sharpness: PositiveFloat = 0.5
    """The layers are joined by a soft maximum: near 0 their mean, and when large their maximum."""
    least_spread: NonNegativeFloat = 0.2
    """Novelty is taken to vary by at least this, however alike honest uploads are."""
    least_unlearning: NonNegativeFloat = 0.07
    """The same for unlearning."""
    least_length: NonNegativeFloat = 0.5
    """The same for the log of an update's length."""
    prior: NonNegativeFloat = 3.0
    """Those three count as so many honest uploads, which matters while there are few."""
    noise: float = Field(0.3, ge=1e-3)
    """Ridge of the regression through which similar uploads share evidence."""
    majority_ratio: float = Field(6.0, gt=1)
    """A trigger is common if many answer it so many times as much as the least affected do."""
