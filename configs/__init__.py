"""Presets: configs that run by name."""
