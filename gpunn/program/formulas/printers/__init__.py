"""A traced formula as NumPy calls, Numba source or CUDA C++."""
