"""FilterFL as a Flower strategy: ``FilterFLStrategy(Filter(model, shape, mean=..., std=...))``."""

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp.strategy import FedAvg

from fedml_filterfl import Filter


class FilterFLStrategy(FedAvg):
    def __init__(self, defense: Filter, **options):
        super().__init__(**options)
        self.defense = defense

    def configure_train(self, server_round, arrays, config, grid):
        self.previous = arrays.to_torch_state_dict()
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        replies = [reply for reply in replies if reply.has_content()]
        if len(replies) < 2:
            return None, None  # nothing to compare: Flower keeps the previous model
        uploads = [reply.content[self.arrayrecord_key].to_torch_state_dict() for reply in replies]
        nodes = [reply.metadata.src_node_id for reply in replies]
        outcome = self.defense(self.previous, uploads, nodes)
        return ArrayRecord(outcome.weights), MetricRecord({"excluded": sum(outcome.excluded)})
