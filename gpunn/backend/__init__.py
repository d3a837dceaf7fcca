"""The operations that backprop is written against, and their NumPy and CuPy implementations."""
