"""The language model: loading, adapters, log-probs, samplers and the learner."""
