"""How to reach an MQTT broker and an S3 store. It holds passwords, so no run stores it."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field, StringConstraints, ValidationError, model_validator

from fedml_filterfl.core.component import Options

MQTT_KEY, S3_KEY = "customized_training_mqtt_config", "customized_training_s3_config"


class _Service(Options):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _any_case(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            raise ValueError(f"must be a mapping of {', '.join(map(str.upper, cls.model_fields))}")
        return {str(key).strip().lower(): value for key, value in given.items()}


class Broker(_Service):
    """FedML's ``customized_training_mqtt_config``."""

    broker_host: str = Field(min_length=1)
    broker_port: int = Field(1883, gt=0, lt=2**16)
    mqtt_user: str | None = None
    mqtt_pwd: str | None = Field(None, repr=False)
    mqtt_keepalive: int = Field(180, gt=0, lt=2**16)

    def for_fedml(self) -> dict[str, Any]:
        """Return the mapping as FedML reads it."""
        return {key.upper(): value for key, value in self}

    def __str__(self) -> str:
        return f"the MQTT broker at {self.broker_host}:{self.broker_port}"


class Bucket(_Service):
    """FedML's ``customized_training_s3_config``."""

    bucket_name: str = Field(min_length=1)
    cn_s3_aki: str = Field(min_length=1, repr=False)
    cn_s3_sak: str = Field(min_length=1, repr=False)
    cn_s3_endpoint: Annotated[str, StringConstraints(pattern=r"^https?://[\w\[]")] | None = None
    cn_region_name: Annotated[str, StringConstraints(pattern=r"^[a-zA-Z0-9-]+$")] | None = None

    @model_validator(mode="after")
    def _check_place(self) -> Bucket:
        if not (self.cn_s3_endpoint or self.cn_region_name):
            raise ValueError("needs CN_S3_ENDPOINT, or for Amazon's own store CN_REGION_NAME")
        return self


class Access(_Service):
    """Both services, and the name that keeps a run's messages apart from another's."""

    broker: Broker = Field(validation_alias=MQTT_KEY)
    bucket: Bucket = Field(validation_alias=S3_KEY)
    run_id: Annotated[str, StringConstraints(pattern=r"^[\w.-]{1,100}$")] = "0"

    model_config = ConfigDict(validate_by_name=True)


def own_services(values: Mapping[str, Any], problems: list[str]) -> Access | None:
    """Return the services that a config names, if any. No message repeats a value."""
    given = {k: values[k] for k in (MQTT_KEY, S3_KEY, "run_id") if values.get(k) not in (None, "")}
    if not given.keys() - {"run_id"}:
        return None
    try:
        return Access.model_validate(given)
    except ValidationError as error:
        for item in error.errors():
            key, *inner = map(str, item["loc"])
            why = item["msg"].removeprefix("Value error, ")
            if item["type"] == "missing" and not inner:
                why = "is missing; name both of your own services, or neither for local ones"
            problems.append(": ".join([key, *map(str.upper, inner), why]))
        return None
