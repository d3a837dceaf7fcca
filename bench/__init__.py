"""Benchmarks of gpunn, alone and beside its peers. Run them from the root of the repository."""
