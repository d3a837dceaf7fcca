"""The code that Numba compiles. Only `compiler.py` imports it, and only when the cache lacks an op.

The cache watches these files and `records.py`, so nothing here may use another part of gpunn.
"""
