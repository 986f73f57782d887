"""HotpotQA as ranking (ECPO appendix K.3): answers are the candidates, and sentences the events."""
