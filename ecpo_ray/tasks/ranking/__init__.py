"""ECPO: rank a window's candidates, and cite evidence that a verifier can check."""
