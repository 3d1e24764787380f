"""The learning task, local training, testing and local differential privacy."""
