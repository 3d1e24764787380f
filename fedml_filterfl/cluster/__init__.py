"""What a run over several processes needs besides FedML's engines."""
