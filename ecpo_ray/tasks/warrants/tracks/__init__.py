"""Cases and reference warrants, derived from four public corpora by stated rules."""
