"""`fused`: a recorded step printed as CUDA kernels of our own. In the order that a step passes through:

spec.py       what of a task is compiled in
stages.py     the step's ops, grouped between barriers and given places in shared memory
printer.py    each stage as a call into kernels/fused_*.cuh; tiling.py shares its work among the lanes
one_block.py  the kernel of the one-block form
spread.py     the kernels of the spread form
rules.py      which form runs, or why none does
engine.py     allocates and launches, through arguments.py
"""
