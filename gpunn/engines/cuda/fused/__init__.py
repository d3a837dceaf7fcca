"""`fused`: a recorded step printed as CUDA kernels of our own."""
