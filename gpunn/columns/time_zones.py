"""Time zones: their names, and how far their clocks are ahead of UTC. Times are seconds since 1970."""

from __future__ import annotations

import datetime as dt
from bisect import bisect_left
from zoneinfo import ZoneInfo

import numpy as np

from gpunn.program.parameters import Array

DAY = 86_400
_FIRST, _LAST = -6.2e10, 2.5e11  # within the years that Python knows
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


def time_zone(name: str) -> dt.tzinfo | None:
    """From a name such as Europe/Oslo, or an offset such as +02:00."""
    if name == "UTC":
        return dt.UTC
    return dt.datetime.strptime(name, "%z").tzinfo if name[0] in "+-" else ZoneInfo(name)


def name_of(zone: dt.tzinfo | None) -> str:
    """The IANA name of a zone from zoneinfo or pytz, or "" if it has none."""
    return getattr(zone, "key", None) or getattr(zone, "zone", None) or ""


def offset_at(moment: float, zone: dt.tzinfo | None) -> float:
    utc = _EPOCH + dt.timedelta(seconds=min(max(moment, _FIRST), _LAST) // 1)
    return (utc.astimezone(zone).utcoffset() or dt.timedelta()).total_seconds()


def offsets_at(moments: Array, zone: dt.tzinfo | None) -> Array:
    """The zone is asked twice for each day, and for each moment only on a day when the clocks change."""
    moments = np.nan_to_num(moments)
    days, day_of_row = np.unique(moments // DAY * DAY, return_inverse=True)
    ends = np.array([(offset_at(day, zone), offset_at(day + DAY, zone)) for day in days.tolist()])
    offsets, at_end = ends[day_of_row].T
    changing = np.flatnonzero(offsets != at_end)
    offsets[changing] = [offset_at(moment, zone) for moment in moments[changing].tolist()]
    return offsets


def transitions(zone: dt.tzinfo | None) -> tuple[list[float], list[float]]:
    """Each moment from 1900 to 2200 at which the clocks change, after −∞, and the offset from then on."""
    first, last = (int(np.datetime64(year, "s").astype(np.int64)) for year in ("1900", "2200"))
    starts, offsets = [-np.inf], [offset_at(first, zone)]
    for end in range(first, last, 4 * DAY):
        if (offset := offset_at(end, zone)) != offsets[-1]:
            seconds = range(end - 4 * DAY, end + 1)
            starts.append(seconds[bisect_left(seconds, True, key=lambda s: offset_at(s, zone) == offset)])
            offsets.append(offset)
    return starts, offsets
