"""From an annotated corpus to a ranking data set: ECPO algorithm 1."""
