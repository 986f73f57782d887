"""EAGER: event extraction as code, with six verifiable rewards."""
