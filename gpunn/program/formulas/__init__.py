"""Activations, losses and update rules, each stated once as plain NumPy, and printed for every engine."""
