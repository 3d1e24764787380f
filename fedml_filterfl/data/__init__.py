"""Data sets as tensors, and the clients' shares of them."""
