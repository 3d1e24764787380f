"""FilterFL and its relatives, with a file for each of the paper's three steps."""
