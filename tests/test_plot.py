import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

import gpunn
from tests.support import assert_close, problem, run_python

pyplot = pytest.importorskip("matplotlib.pyplot")

X, Y = problem(120, 4, 1, "squared_error")
XOR = [[[-10, 20, 25], [30, -21, -22]], [[-31, 23, 24]]]


@pytest.fixture
def ax():
    return pyplot.Figure().add_subplot()


def texts(ax):
    return [text.get_text() for text in ax.texts]


def test_history_draws_both_losses_by_epoch(ax):
    net = gpunn.Network([4, 3, 1], loss="squared_error", random_state=0, device="cpu")
    history = net.fit(X, Y, epochs=3, X_val=X[:9], y_val=Y[:9])
    assert gpunn.plot.history(history, ax) is ax
    assert [text.get_text() for text in ax.get_legend().texts] == ["training", "validation"]
    gpunn.plot.history(net, ax)
    assert_close([line.get_ydata() for line in ax.lines], [history.loss, history.validation_loss] * 2)
    assert list(ax.lines[0].get_xdata()) == [1, 2, 3]


def test_history_draws_each_member_and_names_each_kind_once(ax):
    model = gpunn.TabularRegressor(3, max_time=1e-9, device="cpu").fit(X, Y)
    gpunn.plot.history(model, ax)
    assert (len(ax.lines), len(ax.get_legend().texts)) == (6, 2)
    with pytest.raises(ValueError, match="TabularRegressor is several networks"):
        gpunn.plot.weights(model, ax)


def test_network_puts_each_weight_on_its_own_line(ax):
    assert gpunn.plot.network(gpunn.Network.from_theta(XOR, "sigmoid", "binary_cross_entropy"), ax) is ax
    assert texts(ax) == [*map(str, np.concatenate(XOR).ravel()), "+1", "+1", "x1", "x2", "y"]
    # The first hidden unit's weight from x2: up from the lowest input, in the colour of its sign.
    assert ax.lines[2].get_xydata().tolist() == [[0, -0.5], [1, 0.5]]
    assert ax.lines[2].get_color() == ax.lines[1].get_color() != ax.lines[0].get_color()
    assert ax.lines[2].get_linewidth() > ax.lines[0].get_linewidth()


def test_network_shows_names_as_they_are_written(ax):
    names = ["$ in, $ out", r"$\nosuch$", "_a", "b^2"]
    model = gpunn.MLPClassifier(2, max_iter=1, device="cpu")
    model.fit(pd.DataFrame(X, columns=names), np.where(Y[:, 0] > 0, "$5 to $_", "$1"))
    gpunn.plot.network(model, ax).figure.draw_without_rendering()
    assert texts(ax)[-5:] == [*names, "$5 to $_"]


def test_weights_tiles_the_units_without_their_biases(ax):
    first = np.array([[99, 1, 2, 3, 4, 5, -10], [99, 0, 0, 0, 0, 0, 0], [99, 2, 0, 0, 0, 0, 1]])
    net = gpunn.Network.from_theta([first, np.ones((2, 4))])
    sheet = gpunn.plot.weights(net, ax, shape=(2, 3)).images[0].get_array()
    assert_close(sheet[1:3, 1:4], [[0.1, 0.2, 0.3], [0.4, 0.5, -1]], 1e-6)
    assert_close(sheet[4:6, 1:4], [[1, 0, 0], [0, 0, 0.5]])
    assert sheet.count() == 18
    assert gpunn.plot.weights(net, ax, shape=(1, 2, 3), max_units=1).images[1].get_array().shape == (3, 4, 3)


def test_without_axes_each_makes_its_own():
    pyplot.switch_backend("agg")
    model = gpunn.MLPRegressor(hidden_layer_sizes=2, max_iter=2, device="cpu").fit(X, Y[:, 0])
    figures = {draw(model).figure for draw in (gpunn.plot.history, gpunn.plot.network, gpunn.plot.weights)}
    pyplot.close("all")
    assert len(figures) == 3


@pytest.mark.parametrize(
    ("name", "model", "options", "error", "message"),
    [
        ("history", gpunn.Network([2, 2]), {}, ValueError, "no epochs to draw"),
        ("history", gpunn.MLPClassifier(), {}, NotFittedError, "not fitted"),
        ("history", [1.0, 0.5], {}, TypeError, "model is a list"),
        ("network", gpunn.Network([784, 2]), {}, ValueError, r"\[784, 2\] units are too large"),
        ("network", gpunn.Network([2, 2]), {"inputs": ["a"]}, ValueError, "1 names for 2 units"),
        ("weights", gpunn.Network([6, 2]), {}, ValueError, "6 inputs are not a square"),
        ("weights", gpunn.Network([6, 2]), {"shape": (2, 2)}, ValueError, r"shape=\(2, 2\)"),
    ],
)
def test_what_cannot_be_drawn_is_refused(ax, name, model, options, error, message):
    with pytest.raises(error, match=message):
        getattr(gpunn.plot, name)(model, ax, **options)


def test_without_matplotlib_the_error_names_the_extra():
    code = """
        import sys
        sys.modules["matplotlib"] = None
        import gpunn
        try:
            gpunn.plot
        except ImportError as error:
            print(error)
    """
    assert "gpunn[plot]" in run_python(code)


def test_a_network_shows_one_rows_values():
    net = gpunn.Network.from_theta([[[0, 1, 0.5], [1, -1, -0.5]], [[0.5, 1, 3]]], "relu", "squared_error")
    shown = {text.get_text() for text in gpunn.plot.network(net, row=[1, 2], target=1.5).texts}
    assert {"x = 2", "u = 2\nh = 2\nδ = 2", "u = -1\nh = 0\nδ = 0", "u = 2.5\nh = 2.5\nδ = 2"} < shown
    assert "u = -1\nh = 0" in {text.get_text() for text in gpunn.plot.network(net, row=[1, 2]).texts}
    with pytest.raises(ValueError, match="one row of 2 inputs"):
        gpunn.plot.network(net, row=[[1, 2], [3, 4]])
    with pytest.raises(ValueError, match="Give row too"):
        gpunn.plot.network(net, target=1.5)


def test_a_classifiers_target_is_its_label():
    model = gpunn.MLPClassifier((2,), learning_rate="cosine", max_iter=1, random_state=0, device="cpu")
    chance = model.fit([[0], [1]], ["no", "yes"]).predict_proba([[1]])[0, 1]
    texts = [text.get_text() for text in gpunn.plot.network(model, row=[1], target="yes").texts]
    assert texts[-1].endswith(f"h = {chance:.3g}\nδ = {chance - 1:.3g}")
    with pytest.raises(ValueError, match="target='maybe' is not a class"):
        gpunn.plot.network(model, row=[1], target="maybe")
