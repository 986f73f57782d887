"""The frozen event extractor of ECPO appendix B: an encoder that tags triggers and arguments."""
