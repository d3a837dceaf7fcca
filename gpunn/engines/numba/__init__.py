"""`compiled`: one Numba function walks the recorded step. Only `rules` may be imported without Numba."""
