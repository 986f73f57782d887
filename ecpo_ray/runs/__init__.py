"""Recipes, run folders, checkpoints and metric sinks."""
