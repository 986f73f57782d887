"""ECPO's audit: whether a ranker's evidence holds up away from the verifier that it knows."""
