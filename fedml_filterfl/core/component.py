"""What defenses and attacks have in common: frozen settings, and state that can be saved."""

from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

if TYPE_CHECKING:
    from fedml_filterfl.core.updates import State


class Options(BaseModel):
    """A frozen, checked group of settings. A string under a field is its description."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and annotation in (int, float, int | None, float | None):
            raise ValueError("must be a number")
        return value


class Component:
    """A registered algorithm.

    A nested ``Settings`` class declares its config keys: the field ``history`` of the algorithm
    registered as ``filterfl`` is the key ``filterfl_history``.
    """

    Settings: ClassVar[type[Options]] = Options
    settings: Any
    revision: ClassVar[int] = 1
    """Raise it with any change that alters results, so that reports keep old runs apart."""

    def cautions(self) -> list[str]:
        """Return what a reader of the results must know, such as a reduced budget.

        The sentences go into ``summary.json``, the report and the terminal.
        """
        return []

    def reduced_budget(self, name: str, *fields: str, **original: int) -> list[str]:
        """Return a caution if a setting is under its authors' value.

        That value is the default for ``fields``, and is given for those in ``original``.
        """
        original = {key: self.Settings.model_fields[key].default for key in fields} | original
        cuts = [
            f"{name}_{key} is {value}, not {full}"
            for key, full in original.items()
            if (value := getattr(self.settings, key)) < full
        ]
        return [f"'{name}' ran on less than its original budget: {'; '.join(cuts)}."] * bool(cuts)

    def state_dict(self) -> State:
        """Return everything that is remembered between rounds, as named tensors."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """Replace what is remembered with a result of :meth:`state_dict`, possibly on the CPU."""
