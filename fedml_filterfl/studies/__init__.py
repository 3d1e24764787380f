"""Studies: grids of runs, and the tables and figures made from their folders."""
