"""Changes to an image that should bring about the target class."""
