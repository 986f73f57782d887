"""The algorithm: groups, advantages, losses, KL control, staleness and batch plans."""
