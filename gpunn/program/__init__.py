"""What a step computes: formulas, layers and optimizers, recorded as a list of ops."""
