"""The GPU's engines: eager.py launches each op, graph.py replays those launches, and fused/ merges them.

Start at ops.py, which binds each op of a recorded step to cuBLAS or to one kernel. The kernels are put
together in gather.py, maps.py, losses.py and update.py, from the C++ in kernels/ and the printed formulas.
All three engines take their batches from feed.py. measuring.py and tuning.py serve `gpunn tune`.
"""
