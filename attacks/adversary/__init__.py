"""The adversary, who combines triggers, a training rule and a schedule."""
