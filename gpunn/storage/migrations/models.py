"""An encoded model, or an estimator's pickled attributes, of any format version, in today's form.

A field that was added with a default needs nothing here, since decoding fills that in.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gpunn.storage.migrations import FORMAT_VERSION, check_version

Encoded = dict[str, Any]


def upgrade_model(encoded: Encoded, version: int) -> Encoded:
    if version == FORMAT_VERSION:
        return encoded
    encoded = _without_version_marks(encoded)
    return encoded | _table_model(encoded) if "table" in encoded else _with_new_head_in_state(encoded)


def upgrade_attributes(state: Encoded) -> Encoded:
    """Of a pickled estimator. The networks among them have been brought up to date by themselves."""
    state = dict(state)
    if check_version(state.pop("_format_version"), "This pickle") == FORMAT_VERSION:
        return state
    if "_coefs" in state or "_intercepts" in state:  # version 1; a fitted model has them in its network too
        assigned = state.pop("_coefs", None), state.pop("_intercepts", None)
        state |= {} if state.get("_net") else {"_assigned_weights": assigned}
    if (assigned := state.pop("_coefficients", None)) is not None:  # version 2, on an unfitted model
        state["_assigned_weights"] = tuple(assigned[:2])
    if state.get("_net") and state.pop("_has_new_head", False):
        state["_net"]._state.has_new_head, state["_net"]._state.random_layers = True, 1
    if "_ensemble" in state:  # a table model of version 1
        state["_model"] = {"table": state.pop("_encoder"), "ensemble": state.pop("_ensemble")._encode(False)}
        state["_model"] |= {"target": state.pop("_target")} if "_target" in state else {}
    if "_model" in state:
        state["_model"] = _table_model(_without_version_marks(state["_model"]))
    return state


def _without_version_marks(value: Any) -> Any:
    """Version 2 marked each new part. An encoder keeps its mark, and a mapping's keys are the user's."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_version_marks, value))
    if not isinstance(value, dict):
        return value
    return {
        key: part if key in ("table", "mapping") else _without_version_marks(part)
        for key, part in value.items()
        if key != "format_version"
    }


def _table_model(encoded: Encoded) -> Encoded:
    if "mixture" not in encoded:
        encoded = _table_model_of_version_1(encoded)
    # The targets' scaling stood beside the ensemble, and is now each member's own.
    members, intervals = encoded["mixture"]["members"], encoded["intervals"]
    architecture = members[0]["architecture"]
    shift, scale = (
        np.full(architecture["sizes"][-1], encoded["target"][key], float) for key in ("shift", "scale")
    )
    if architecture["loss"] not in ("cross_entropy", "binary_cross_entropy"):
        members = [
            member | {"target_scaling": _scaling(member["target_scaling"], shift, scale)}
            for member in members
        ]
    intervals = intervals and intervals | {"scaling": np.stack([shift, 1 / np.where(scale > 0, scale, 1)])}
    intervals = intervals and intervals | {"widening": None, "deviations": None}
    ensemble = encoded["mixture"] | {"members": members}
    return encoded | {"ensemble": ensemble, "intervals": intervals, "clipped": []}


def _scaling(inner: Any, shift: Any, scale: Any) -> Any:
    """The one scaling that does what `inner`, if there is one, and then shift + scale × that did."""
    inner = (0, 1) if inner is None else inner
    with np.errstate(divide="ignore"):
        return np.stack([shift + scale * inner[0], inner[1] / scale])


def _with_new_head_in_state(encoded: Encoded) -> Encoded:
    """An MLP's mark that its last layer is new was one of its attributes."""
    if "members" in encoded:
        return encoded | {"members": list(map(_with_new_head_in_state, encoded["members"]))}
    if "network" in encoded and encoded["attributes"].pop("_has_new_head", False):
        encoded["network"]["state"] |= {"has_new_head": True, "random_layers": 1}
    return encoded


def _table_model_of_version_1(encoded: Encoded) -> Encoded:
    """That holds a whole `MLPEnsembleClassifier` or `MLPEnsembleRegressor`, whose members count alike."""
    networks = [member["network"] for member in encoded["ensemble"]["members"]]
    states = [network["state"] for network in networks]
    target = encoded.get("target", {"mean": 0, "deviation": 1})
    return {
        "table": encoded["table"],
        "mixture": {"members": states, "weights": np.ones(len(states))},
        "target": {"shift": target["mean"], "scale": target["deviation"]},
        "mean_inputs": np.zeros(states[0]["architecture"]["sizes"][0]),  # each number at its median
        "epochs": max(state["progress"]["epochs"] for state in states),
        "engine": networks[0]["engine_"] or "",
        **dict.fromkeys(("validation", "importances", "intervals")),
    }


class Coefficients(NamedTuple):
    """Version 2 pickled this for an unfitted MLP that had only one of `coefs_` and `intercepts_`."""

    coefs: Any = None
    intercepts: Any = None
    views: Any = ()
    buffer: Any = None
