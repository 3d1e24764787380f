"""Ways in which an attacker trains."""
