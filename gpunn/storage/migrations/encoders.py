"""An encoded table encoder of any format version, in today's form. It states its own version from 2 on."""

from __future__ import annotations

import math
import re
from typing import Any

from gpunn.storage.migrations import check_version

Encoded = dict[str, Any]

# The later steps of a saved pipeline know an encoder's outputs by these names.
SUFFIXES_BEFORE_VERSION_3 = {
    "missing": "blank",
    "target_encoding": "mean",
    "value_encoding": "mean",
    "piecewise_linear": "ramp",
}
_YEAR = 365.2425 * 86_400


def upgrade_encoder(encoded: Encoded) -> Encoded:
    version = check_version(encoded.get("format_version", 1), "This encoder")
    if version >= 3:
        return encoded
    left_out = [[position, _without_cells(reason)] for position, reason in encoded.get("left_out", [])]
    return encoded | {"rules": version, "columns": [*map(_column, encoded["columns"])], "left_out": left_out}


def _without_cells(reason: str) -> str:
    """Version 2 quoted a cell of the column that it left out."""
    if reason.endswith("is not a number, a date or a label"):
        return "its cells are not numbers, dates or categories"
    return re.sub(r"(?s), such as .*, seldom repeat", " seldom repeat", reason)


def _column(column: Encoded) -> Encoded:
    kind, share = column["kind"], column.get("unknown_share")
    new = {
        "position": column["position"],
        "kind": kind,
        "profile": None if share is None else _missing(share),
    }
    if kind == "text":
        terms = {"buckets": column["terms"]["buckets"], "idf": column["terms"]["rarity"]}
        return new | {"terms": terms} | {name: column[name] for name in ("projection", "centre", "topics")}
    if kind == "category":
        known = len(list(filter(None, column["labels"])))
        if share is not None and known <= 20 and (share < 0.05 or None in column["labels"]):
            new["profile"]["category_shares"] = [1 / known for _ in range(known)]
        return new | {
            "categories": column["labels"],
            "one_hot": column["one_hot"],
            "target_encoding": column["means"],
            "pairs": [],
        }
    new["parts"] = {
        name: {"marks_missing" if key == "marks_blanks" else key: value for key, value in part.items()}
        for name, part in column["parts"].items()
    }
    if "had_strays" in column:  # version 1, whose reader is in version1_cells.py
        spelling = {"kind": kind, "ignores": ["word"] if column["had_strays"] else []}
        return new | {"spelling": spelling, "value_encodings": []}
    return new | {
        "spelling": _spelling(column["spelling"]),
        "profile": _number_profile(column["usual"], kind),
        "value_encodings": column["value_means"],
    }


def _spelling(old: Encoded) -> Encoded:
    """Version 2 stored the words among the values, and took every time of day in UTC."""
    ignores = ["other unit", "word"] if old["strays"] else []
    if old["kind"] == "number":
        return {"convention": old["convention"], "unit": old["unit"], "ignores": ignores}
    ignores += ["other order"] * any(re.search(r"\d[-/.] ?\d", word) for word in old["strays"])
    return {"convention": old["convention"], "zoned": old["zoned"], "zone": "UTC", "ignores": ignores}


def _missing(share: float) -> Encoded:
    return {"missing_share": share, "may_be_missing": share > 0.5}


def _number_profile(usual: Encoded, kind: str) -> Encoded:
    """Version 2 did not record whether a column was a series or an ID, so it is allowed to be either."""
    lowest, highest = usual["lowest"], usual["highest"]
    margin = 20 * _YEAR if kind == "date" else max(usual["high"] - usual["low"], 4 * abs(usual["high"]))
    return _missing(usual["blank_share"]) | {
        "lowest": lowest,
        "highest": highest,
        "low": usual["low"] - margin,
        "high": math.inf if kind == "date" else usual["high"] + margin,
        "tiny": usual["tiny"] / 5,
        "outlier_share": usual["far_share"],
        "outliers": 1 << 31,
        "repeats": True,
        "consecutive": kind == "number" and lowest % 1 == highest % 1 == 0,
    }
