"""FedML's standalone FedAvg with its own trainer. Only the sampling and the test are the job's."""

import argparse

import fedml
import job
from fedml.simulation.sp.fedavg import FedAvgAPI

from fedml_filterfl.adapter.patches import go_offline

clock = job.Clock()


class SameWork(FedAvgAPI):
    """Stock, it would test on every client's training data too, which costs far more."""

    def _client_sampling(self, round_idx, *_):
        return job.COHORTS[round_idx]

    def _local_test_on_all_clients(self, round_idx):
        clock.round_ended(lambda: job.accuracy(self.model))


go_offline()
args = argparse.Namespace(**job.SETTINGS.model_dump(mode="json"))
args.enable_attack = args.enable_defense = args.using_mlops = False
args.rank, args.role, args.run_id, args.frequency_of_the_test = 0, "server", "0", 1
args = fedml.init(args, should_init_logs=False)
loaders = {client: job.loader(client) for client in range(args.client_num_in_total)}
sizes = {client: len(loader.dataset) for client, loader in loaders.items()}
tests = dict.fromkeys(loaders, job.loader(None))
dataset = [sum(sizes.values()), len(tests[0].dataset), None, tests[0], sizes, loaders, tests, 10]
SameWork(args, job.DEVICE, dataset, job.network()).train()
