"""Mathematics that several defenses share, and building the one that a config names."""
