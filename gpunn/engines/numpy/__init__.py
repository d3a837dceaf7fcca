"""`eager` on the CPU: a step as NumPy calls on fixed buffers."""
