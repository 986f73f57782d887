"""Train language models whose answers come with evidence that a program can check."""

__version__ = "0.1.0"
