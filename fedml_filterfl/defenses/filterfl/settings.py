"""The settings of FilterFL's Steps 1 and 2."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedml_filterfl.core.component import Options
from fedml_filterfl.settings.types import Fraction


class RecoverySettings(Options):
    """The settings of Steps 1 and 2."""

    e1: NonNegativeInt = 12
    """Training steps of CGAN-1."""
    e2: NonNegativeInt = 15
    """Training steps of CGAN-2."""
    gamma1: Fraction = 0.75
    """γ₁ of the paper's Equation 2."""
    generator_rate: PositiveFloat = 3e-3
    """Adam's learning rate for both generators."""
    grid: int = Field(6, ge=0, le=64)
    """CGAN-1 draws so many points a side, which keeps its samples smooth. 0: every pixel."""
    radius: PositiveFloat = 3.0
    """Largest L2 norm of a trigger, with pixels in [0, 1]."""
    penalty: NonNegativeFloat = 0.5
    """Weight of the demand that a trigger leave the previous model alone."""
    sharpen_classes: PositiveInt = 2
    """Classes whose triggers are sharpened to the end against each upload."""
    sharpen_steps: NonNegativeInt = 8
    """Ascent steps of that sharpening."""
    samples: PositiveInt = 10
    """Most generated samples that a trigger is tried on, so that cost is linear in classes."""
