"""Pictures of a model. Each function draws on Matplotlib axes, new ones by default, and returns them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.data.arrays import to_host
from gpunn.data.reading import as_numbers
from gpunn.network import Network
from gpunn.program.parameters import Array
from gpunn.program.state import History

try:
    from matplotlib import pyplot, ticker
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError("gpunn.plot needs Matplotlib. Install it with: pip install 'gpunn[plot]'") from error

__all__ = ["history", "importances", "network", "weights"]

_POSITIVE, _NEGATIVE = "#b2182b", "#2166ac"  # the ends of the colour map of `weights`
_BEHIND_TEXT = {"facecolor": "white", "edgecolor": "none", "pad": 0.8}
_MOST_UNITS = 32
_MOST_LABELLED = 40  # weights; more numbers than that would cover each other


def _axes(ax: Axes | None, size: tuple[float, float] | None = None) -> Axes:
    return pyplot.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def _networks(model: Any) -> list[Network]:
    if isinstance(model, Network):
        return [model]
    if hasattr(model, "best_estimator_"):
        return _networks(model.best_estimator_)
    if not hasattr(model, "_check_fitted"):
        raise TypeError(
            f"model is a {type(model).__name__}. Give a gpunn Network or a fitted gpunn estimator."
        )
    model._check_fitted()
    return [member.network_ for member in getattr(model, "estimators_", [model])]


def _histories(model: Any) -> list[History]:
    if isinstance(model, History):
        return [model]
    if hasattr(model, "explain"):  # a table model
        return [state.progress.history for state in model._ensemble().states]
    return [network.history_ for network in _networks(model)]


def _theta(model: Any) -> list[Array]:
    if hasattr(model, "explain") or hasattr(model, "estimators_"):
        way_out = (
            "Give one of its estimators_" if hasattr(model, "estimators_") else "Use history or importances"
        )
        raise ValueError(f"A {type(model).__name__} is several networks. {way_out}.")
    return _networks(model)[0].theta


def history(model: Any, ax: Axes | None = None) -> Axes:
    """The training and validation loss by epoch, of a `History`, a `Network` or a fitted estimator.

    An ensemble gets a pair of curves for each member.
    """
    histories = _histories(model)
    if not histories[0].loss:
        raise ValueError("The model has no epochs to draw. Fit it first, with solver='adam' or 'sgd'.")
    ax, losses = _axes(ax), []
    for name, field in (("training", "loss"), ("validation", "validation_loss")):
        style: dict[str, Any] = {"label": name, "alpha": 1 if len(histories) == 1 else 0.6}
        for curve in filter(None, (getattr(one, field) for one in histories)):
            (line,) = ax.plot(range(1, len(curve) + 1), curve, marker="o" if len(curve) == 1 else "", **style)
            style |= {"label": "_member", "color": line.get_color()}
            losses += curve
    if 0 < 20 * min(losses) < max(losses):
        ax.set_yscale("log")
    ax.set(xlabel="epoch", ylabel="loss")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend()
    return ax


def importances(model: Any, ax: Axes | None = None, *, max_columns: int = 20) -> Axes:
    """A table model's `feature_importances_` as bars: the `max_columns` largest, from the top down."""
    if not hasattr(model, "explain"):
        raise TypeError(f"model is a {type(model).__name__}. Give a TabularClassifier or TabularRegressor.")
    fitted = model._fitted()
    if fitted.importances is None:
        raise ValueError("The model has no feature_importances_, which a finished fit gives. Fit it again.")
    order = np.argsort(-fitted.importances, kind="stable")[: checks.whole_number("max_columns", max_columns)]
    ax, heights = _axes(ax, (6.4, 1 + 0.3 * len(order))), -np.arange(len(order))
    ax.barh(heights, fitted.importances[order], color=_NEGATIVE)
    ax.set_yticks(heights, [str(fitted.encoder.name(column)) for column in order], parse_math=False)
    ax.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    ax.set_xlabel("share of the predictions")
    return ax


def network(
    model: Any,
    ax: Axes | None = None,
    *,
    inputs: Sequence[Any] | None = None,
    outputs: Sequence[Any] | None = None,
    row: Any = None,
    target: Any = None,
) -> Axes:
    """A small network: red weights are positive, blue ones negative, and "+1" feeds the biases.

    `inputs` and `outputs` name the units; by default an estimator's columns and classes do.
    With a `row` of inputs, each unit shows its u and h for it; with that row's `target`, also its δ.
    """
    theta = _theta(model)
    sizes = [theta[0].shape[1] - 1, *map(len, theta)]
    if max(sizes) > _MOST_UNITS:
        raise ValueError(
            f"Layers of {sizes} units are too large to draw: the limit is {_MOST_UNITS} a layer. "
            "Use gpunn.plot.weights."
        )
    classes = getattr(model, "classes_", None)
    if outputs is None and classes is not None:
        outputs = classes[-sizes[-1] :]  # one unit for two classes stands for the second
    if inputs is None and getattr(model, "n_features_in_", None) == sizes[0]:  # not so behind an encoding
        inputs = getattr(model, "feature_names_in_", None)
    inputs = _names("inputs", inputs, sizes[0])
    outputs = _names("outputs", outputs, sizes[-1])
    values = _unit_values(model, row, target)
    ax = _axes(ax, (2 + 2.4 * len(theta), min(10, 1.6 + (1.3 if values else 0.8) * max(sizes))))
    # Each layer's heights, the bias unit's first.
    heights = [(size - 1) / 2 - np.arange(-1, size) for size in sizes]
    _draw_weights(ax, theta, heights)
    diameter = min(26, 0.7 * 72 * ax.bbox.height / ax.figure.dpi / (1 + max(sizes)))  # points
    for layer, height in enumerate(heights):
        circles: dict[str, Any] = {"s": diameter**2, "edgecolors": "0.2", "zorder": 3, "clip_on": False}
        ax.scatter([layer] * sizes[layer], height[1:], c="white", **circles)
        if layer < len(theta):
            ax.scatter(layer, height[0], c="0.9", **circles)
            ax.text(layer, height[0], "+1", ha="center", va="center", size=0.4 * diameter, zorder=4)
    for layer, names, side, align in ((0, inputs, -1, "right"), (len(theta), outputs, 1, "left")):
        offset = side * (diameter / 2 + 4), 0
        for name, y in zip(names, heights[layer][1:]):
            ax.annotate(
                name, (layer, y), offset, textcoords="offset points", ha=align, va="center", parse_math=False
            )
    for layer, (texts, height) in enumerate(zip(values, heights)):
        for text, y in zip(texts, height[1:]):
            style: dict[str, Any] = {
                "ha": "center",
                "va": "top",
                "size": 8,
                "zorder": 5,
                "bbox": _BEHIND_TEXT,
            }
            ax.annotate(text, (layer, y), (0, -diameter / 2 - 3), textcoords="offset points", **style)
    ax.margins(0.08, 0.2 if values else 0.08)
    ax.set_axis_off()
    return ax


def _unit_values(model: Any, row: Any, target: Any) -> list[list[str]]:
    """For each layer from the inputs on, the lines to write below each unit."""
    if row is None:
        if target is not None:
            raise ValueError("target needs the row of inputs that it belongs to. Give row too.")
        return []
    net, x = _networks(model)[0], to_host(as_numbers("row", row))
    if x.size != (features := net.layer_sizes[0]):
        raise ValueError(f"row has shape {x.shape}. Give one row of {features} inputs.")
    x = x.reshape(1, -1)
    forward = net.forward(x)
    shown = {"u": forward.u, "h": forward.h}
    if target is not None:
        target, classes = to_host(target), getattr(model, "classes_", None)
        if classes is not None and np.size(target) == 1:
            if not len(numbers := np.flatnonzero(classes == np.ravel(target)[0])):
                raise ValueError(f"target={target!r} is not a class. Use one of {classes.tolist()}.")
            target = numbers
        shown["δ"] = net.backward(x, np.reshape(target, (1, -1))).delta
    # An embedding widens the first layer's inputs, and a loss's prediction may not be one for each output.
    texts = [[f"x = {value:.3g}" for value in x[0]]]
    for layer, units in enumerate(net.layer_sizes[1:]):
        own = {name: values[layer][0] for name, values in shown.items() if values[layer].shape[1] == units}
        texts.append(["\n".join(f"{name} = {own[name][k] + 0:.3g}" for name in own) for k in range(units)])
    return texts


def _names(what: str, names: Any, count: int) -> list[str]:
    if names is None:
        letter = "x" if what == "inputs" else "y"
        return [f"{letter}{unit + 1}" for unit in range(count)] if count > 1 else [letter]
    names = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(names) != count:
        raise ValueError(f"{what}={names} has {len(names)} names for {count} units. Give one each.")
    return list(names)


def _draw_weights(ax: Axes, theta: list[Array], heights: list[Array]) -> None:
    largest = max(float(np.abs(matrix).max()) for matrix in theta) or 1.0
    labelled = sum(matrix.size for matrix in theta) <= _MOST_LABELLED
    for layer, (matrix, (sources, units)) in enumerate(zip(theta, pairwise(heights))):
        # The numbers stand where the lines are furthest apart: short of where any two cross.
        along = 0.7 / len(matrix) if len(matrix) > 1 else 0.4
        for (unit, source), weight in np.ndenumerate(matrix):
            start, end, share = sources[source], units[1 + unit], abs(weight) / largest
            colour = _POSITIVE if weight > 0 else _NEGATIVE
            ax.plot(
                (layer, layer + 1), (start, end), c=colour, lw=0.4 + 2.6 * share, alpha=0.25 + 0.6 * share
            )
            if labelled:
                ax.text(
                    layer + along,
                    start + along * (end - start),
                    f"{weight:.3g}" if abs(weight) >= 1 else f"{weight:.2g}",
                    color=colour,
                    size=8,
                    ha="center",
                    va="center",
                    bbox=_BEHIND_TEXT,
                )


def weights(
    model: Any, ax: Axes | None = None, *, shape: Sequence[int] | None = None, max_units: int = 64
) -> Axes:
    """The first `max_units` units of the first layer, each as an image of `shape`, square by default.

    Red is positive and blue negative, each unit on its own scale; (height, width, 3) is drawn in colour.
    """
    units = _theta(model)[0][: checks.whole_number("max_units", max_units), 1:]
    count, features = units.shape
    given = (math.isqrt(features),) * 2 if shape is None else tuple(np.ravel(shape).tolist())
    if len(given) < 2 or given[2:] not in ((), (1,), (3,)) or min(given) < 1 or math.prod(given) != features:
        fault = "are not a square image" if shape is None else f"are not an image of shape={shape!r}"
        raise ValueError(f"The {features} inputs {fault}. Give shape=(height, width) or (height, width, 3).")
    height, width = given[:2]
    largest = np.abs(units).max(axis=1, keepdims=True)
    images = (units / np.where(largest > 0, largest, 1)).reshape(count, height, width, -1)
    across = min(count, math.ceil(math.sqrt(count * height / width)))
    sheet = np.full(
        (math.ceil(count / across) * (height + 1) + 1, across * (width + 1) + 1, images.shape[3]), np.nan
    )
    for unit, image in enumerate(images):
        top, left = 1 + unit // across * (height + 1), 1 + unit % across * (width + 1)
        sheet[top : top + height, left : left + width] = image
    ax = _axes(ax)
    if sheet.shape[2] == 3:
        ax.imshow(np.nan_to_num((sheet + 1) / 2, nan=1), interpolation="nearest")
    else:
        colours = pyplot.get_cmap("RdBu_r").with_extremes(bad="0.6")
        ax.imshow(sheet[..., 0], cmap=colours, vmin=-1, vmax=1, interpolation="nearest")
    ax.set_axis_off()
    return ax
