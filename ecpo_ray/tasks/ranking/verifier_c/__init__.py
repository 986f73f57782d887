"""Verifier-C (ECPO appendix K.2), which reads the cited text again with a model of its own."""
