"""Runs first in each Python that a test starts, to shorten its imports."""

import gc
import sys

# Only the tests have scikit-learn. Where transformers finds it, it imports it, with pandas.
sys.modules["sklearn"] = None
# Imports leave no garbage to find. Later collections can only make a test of memory stricter.
gc.set_threshold(20_000)
