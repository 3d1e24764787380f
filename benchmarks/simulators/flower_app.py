"""Flower's simulation on Ray, after its PyTorch quickstart, with a client on each core."""

import job
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

client_app, server_app = ClientApp(), ServerApp()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    """Each node stands for one place in the round, so that the clients are the job's."""
    cohort = job.COHORTS[message.content["config"]["server-round"] - 1]
    model = job.network()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    size = job.train(model, cohort[context.node_config["partition-id"]])
    reply = {
        "arrays": ArrayRecord(model.state_dict()),
        "metrics": MetricRecord({"num-examples": size}),
    }
    return Message(RecordDict(reply), reply_to=message)


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    """Run FedAvg, and test on the server."""
    model, clock, nodes = job.network(), job.Clock(), len(job.COHORTS[0])

    def evaluate(round: int, arrays: ArrayRecord) -> None:
        if round:
            model.load_state_dict(arrays.to_torch_state_dict())
            torch.set_num_threads(job.CORES)
            clock.round_ended(lambda: job.accuracy(model))

    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=nodes, min_available_nodes=nodes)
    strategy.start(grid, ArrayRecord(model.state_dict()), len(job.COHORTS), evaluate_fn=evaluate)


if __name__ == "__main__":
    resources = {"num_cpus": 1, "num_gpus": 0.1 * (job.DEVICE.type == "cuda")}
    backend = {"client_resources": resources, "init_args": {"num_cpus": job.CORES}}
    run_simulation(server_app, client_app, len(job.COHORTS[0]), backend_config=backend)
