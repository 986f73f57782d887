"""How a window is put to a policy, and how its answer is read back."""
