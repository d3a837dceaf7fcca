"""A traced formula as NumPy calls, Numba source, CUDA C++ or ONNX nodes."""
