"""The server's and the client's round, written once for all backends."""
