"""Where a run under ``defaults: fedml`` departs from stock FedML 0.9.6, mostly over its faults."""

from collections.abc import Mapping, Set

from fedml_filterfl.core import registry
from fedml_filterfl.core.component import Options
from fedml_filterfl.settings import Settings

_SHORT_BATCHES = "tests on every test image, where FedML drops the last, short batch"
DATASETS = {
    "fedml:femnist": "weights a client by its images, where FedML counts training and test batches",
    "fedml:fed_cifar100": "augments anew in each epoch, where FedML does so once",
    "fedml:cifar10": _SHORT_BATCHES,
    "fedml:cifar100": _SHORT_BATCHES,
    "fedml:cinic10": "pads crops with black, not by reflection, and tests on all test images as "
    "they are, where FedML augments them and drops the last, short batch",
}
SPARE_OUTPUTS = {"fedml:cnn": "62", "fedml:resnet18_gn": "1,000", "fedml:mobilenet_v3": "1,000"}
ATTACKS = {
    "byzantine": "comes from fixed malicious clients, who take their places in each round's "
    "sample, where FedML spoils random uploads; those who send zeros or noise leave BatchNorm "
    "statistics untrained",
    "label_flipping": "has fixed malicious clients, ratio_of_poisoned_client of all, train on "
    "flipped labels, where FedML's ratio picks rounds and its flipped copy goes unused",
    "model_replacement": "plants a backdoor, where FedML only scales an honest update",
}
DEFENSES = {
    "anomaly_detection": "compares a client with its own last upload, where FedML goes by position",
    "cclip": "clips around the last step, where FedML clips around a random client",
    "crfl": "leaves BatchNorm statistics alone and tests before the noise, unlike FedML",
    "foolsgold": "compares updates by client, where FedML compares weights by position",
    "geo_median": "finds the geometric median, where FedML can return the first client",
    "median": "averages the two middle values, where FedML takes the lower",
    "rlr": "runs, where FedML never calls it",
    "slsgd": "trims each coordinate, where FedML drops whole clients by sample count",
    "trimmed_mean": "trims each coordinate, where FedML drops whole clients by sample count",
    "weak_dp": "runs, where FedML never calls it",
}


def departures(
    settings: Settings, defenses: Mapping[str, Options], unswitched: Set[str]
) -> tuple[str, ...]:
    """Return a notice for each that applies. The config lacks the switches in ``unswitched``."""
    if settings.defaults != "fedml":
        return ()
    attacks = [settings.attack_type] * settings.enable_attack
    chosen = (([settings.dataset], DATASETS), (attacks, ATTACKS), ([*defenses], DEFENSES))
    found = [f"{name} {table[name]}" for names, table in chosen for name in names if name in table]
    found += [
        f"{name} is our {kind.kind}, not one that FedML or an example's script defines"
        for kind, name in ((registry.DATASETS, settings.dataset), (registry.MODELS, settings.model))
        if ":" not in name and name not in kind.foreign()
    ]
    found += [
        f"naming the {kind} switches it on, where FedML also needs enable_{kind}"
        for kind, used in (("attack", attacks), ("defense", defenses))
        if used and f"enable_{kind}" in unswitched
    ]
    algorithm, given = settings.federated_optimizer, settings.model_fields_set
    standalone, silos = settings.backend == "sp", settings.training_type == "cross_silo"
    outputs = SPARE_OUTPUTS.get(settings.model) if settings.dataset != "fedml:femnist" else None
    cases = {
        f"{settings.model} has one output a class, where FedML's has {outputs}": outputs,
        "a client with less than one batch trains on what it has, where FedML's does not train": (
            settings.drop_last
        ),
        "the one client's batches mix the files' clients, where FedML keeps those apart": (
            settings.clients_from_data and settings.client_num_in_total == 1
        ),
        "crfl's bound is fixed, where FedML lowers it to 2 + 0.1 × round on MNIST": (
            getattr(defenses.get("crfl"), "bound", None) and settings.dataset == "fedml:mnist"
        ),
        "momentum applies, where FedML never reads it": (
            settings.momentum and settings.client_optimizer == "sgd"
        ),
        "the attack and the defense run, where FedML's simulations skip them or crash": (
            (attacks or defenses) and settings.training_type == "simulation"
        ),
        "client 0 trains whenever it is sampled, where FedML's silos may train another": silos,
        "FedOpt starts each client from the global model and applies any server_momentum, "
        "unlike FedML's standalone engine": algorithm == "FedOpt" and standalone,
        f"FedProx has its term, with fedprox_mu={settings.fedprox_mu}, where FedML's MPI engine "
        "leaves it out": algorithm == "FedProx" and (not standalone or "fedprox_mu" not in given),
    }
    found += [text for text, applies in cases.items() if applies]
    return tuple(f"a departure: {text}" for text in found)
