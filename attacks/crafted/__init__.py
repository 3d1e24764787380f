"""Uploads that are made up, not trained."""
