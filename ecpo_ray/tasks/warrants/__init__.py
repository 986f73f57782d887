"""RGDT: rule-governed decisions, and whether their stated grounds are complete."""
