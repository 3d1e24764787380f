"""The settings of a run, under FedML's section names and, where it has them, FedML's keys."""

from fedml_filterfl.core.component import Options
from fedml_filterfl.settings.attack import AttackArgs
from fedml_filterfl.settings.backend import CommArgs, DeviceArgs, TrackingArgs
from fedml_filterfl.settings.data import DataArgs, ModelArgs
from fedml_filterfl.settings.defense import DefenseArgs
from fedml_filterfl.settings.fedml_defaults import OWN_CLIENTS
from fedml_filterfl.settings.privacy import PrivacyArgs
from fedml_filterfl.settings.training import CommonArgs, TrainArgs, ValidationArgs

SECTIONS: dict[str, type[Options]] = {
    "common_args": CommonArgs,
    "comm_args": CommArgs,
    "data_args": DataArgs,
    "model_args": ModelArgs,
    "train_args": TrainArgs,
    "validation_args": ValidationArgs,
    "device_args": DeviceArgs,
    "attack_args": AttackArgs,
    "defense_args": DefenseArgs,
    "dp_args": PrivacyArgs,
    "tracking_args": TrackingArgs,
}


class Settings(
    CommonArgs,
    CommArgs,
    DataArgs,
    ModelArgs,
    TrainArgs,
    ValidationArgs,
    DeviceArgs,
    AttackArgs,
    DefenseArgs,
    PrivacyArgs,
    TrackingArgs,
):
    """Every section in one namespace, as FedML flattens them."""

    @property
    def in_script(self) -> bool:
        """Whether the data and the model are those of a user's own FedML script."""
        return self.dataset.startswith("script:")

    @property
    def clients_from_data(self) -> bool:
        """Whether the data set's files overrule ``client_num_in_total``, as they do in FedML."""
        return self.defaults == "fedml" and self.dataset in OWN_CLIENTS
