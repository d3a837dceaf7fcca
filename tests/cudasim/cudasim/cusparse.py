"""Just enough libcusparse for `cupyx.scipy.sparse` to build matrices and hand out their arrays."""

from __future__ import annotations

from ctypes import c_int, c_void_p

import numpy as np

from . import device
from .library import Library

STATUS_TEXT = """
const char *cusparseGetErrorName(int s) {
    return s ? "CUSPARSE_STATUS_NOT_SUPPORTED" : "CUSPARSE_STATUS_SUCCESS";
}
const char *cusparseGetErrorString(int s) { return s ? "see the line that cudasim printed" : "success"; }
"""

library = Library("cusparse", invalid=3, unsupported=10, extra_source=STATUS_TEXT, needs=("nvJitLink",))
routine = library.routine

_streams: dict[int, int] = {}

for name in ("cusparseCreate", "cusparseCreateMatDescr"):
    routine("p", name)(lambda out: setattr(c_void_p.from_address(out), "value", next(device.handles)))
for name in ("cusparseDestroy", "cusparseDestroyMatDescr"):
    routine("p", name)(lambda handle: None)
routine("pp", "cusparseSetStream")(_streams.__setitem__)
routine("pp", "cusparseGetVersion")(lambda handle, out: setattr(c_int.from_address(out), "value", 12600))


@routine("ppiipi", "cusparseXcsr2coo")
def expand_rows(handle, starts, count, rows, out, base):
    def run():
        used = device.checked(starts, 4 * (rows + 1), False, "indptr") + device.checked(
            out, 4 * count, True, "the rows"
        )
        (c_int * count).from_address(out or 0)[:] = np.repeat(
            np.arange(rows) + base, np.diff((c_int * (rows + 1)).from_address(starts))
        )
        return used

    device.submit(device.streams[_streams.get(handle) or 0], device.Work("cuSPARSE", run))
