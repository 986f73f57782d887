"""A language model that answers questions for the tools: guidelines, claims and judgments."""
