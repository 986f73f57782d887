"""Ranked windows for people to read: in the report, and on the sheets of a blinded audit."""
