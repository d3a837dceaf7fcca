"""A libcurand for `cupy.random`'s module-level functions. The numbers are NumPy's, not cuRAND's."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, field

import numpy as np

from . import device
from .library import Library

library = Library("curand", invalid=104, unsupported=103)
routine = library.routine


@dataclass
class Generator:
    stream: int = 0
    rng: np.random.Generator = field(default_factory=np.random.default_rng)


_generators: dict[int, Generator] = {}


@routine("pi", "curandCreateGenerator")
def create(out, kind):
    _generators[handle := next(device.handles)] = Generator()
    ctypes.c_void_p.from_address(out).value = handle


routine("p", "curandDestroyGenerator")(lambda g: _generators.pop(g))
routine("pp", "curandSetStream")(lambda g, stream: setattr(_generators[g], "stream", stream or 0))
routine("pz", "curandSetPseudoRandomGeneratorSeed")(
    lambda g, seed: setattr(_generators[g], "rng", np.random.default_rng(seed))
)
routine("pz", "curandSetGeneratorOffset")(lambda g, offset: None)
routine("pi", "curandSetGeneratorOrdering")(lambda g, ordering: None)


def _register(name: str, extra: str, dtype: type, draw) -> None:
    @routine("ppz" + extra, f"curandGenerate{name}")
    def generate(handle, out, count, *parameters):
        generator = _generators[handle]

        def run():
            values = draw(generator.rng, count, *parameters).astype(dtype)
            used = device.checked(out or 0, values.nbytes, True, "cuRAND's output")
            ctypes.memmove(out, values.ctypes.data, values.nbytes)
            return used

        device.submit(device.streams[generator.stream], device.Work("cuRAND", run))


_register("", "", np.uint32, lambda rng, n: rng.integers(2**32, size=n))
for suffix, letter, real in (("", "f", np.float32), ("Double", "d", np.float64)):
    _register(f"Uniform{suffix}", "", real, lambda rng, n: 1 - rng.random(n))
    _register(
        f"Normal{suffix}", 2 * letter, real, lambda rng, n, mean, deviation: rng.normal(mean, deviation, n)
    )
