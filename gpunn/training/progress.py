"""The progress bar: shown on a terminal or in a notebook, and nowhere else."""

from __future__ import annotations

import time
from typing import Any

from gpunn.errors import is_watched

_QUIET_SECONDS = 0.25  # a fit that ends sooner would only flicker
_REDRAW_SECONDS = 0.1


class ProgressBar:
    def __init__(self, total_rows: int, wanted: bool) -> None:
        self._bar: Any = None
        self._total, self._rows, self._started = total_rows, 0, time.perf_counter()
        self._wanted = wanted and is_watched()
        self._text = ""

    def advance(self, rows: int) -> None:
        self._rows += rows
        if self._bar is not None:
            self._bar.update(rows)
        elif self._wanted and time.perf_counter() - self._started >= _QUIET_SECONDS:
            from tqdm import tqdm

            layout = "{percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {remaining} left{postfix}"
            looks = {"unit": " rows", "unit_scale": True, "leave": False, "bar_format": layout}
            self._bar = tqdm(
                total=self._total,
                initial=self._rows,
                postfix=self._text,
                mininterval=_REDRAW_SECONDS,
                **looks,
            )

    def show(self, epoch: int, loss: float) -> None:
        self._text = f"epoch {epoch}, loss {loss:.4g}"
        if self._bar is not None:
            self._bar.set_postfix_str(self._text, refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
