"""Defenses: one file for each, which registers itself. None imports FedML."""
