"""Counts and pairs of categories, and `categorical_features`."""

import pickle

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn.columns import pairs
from gpunn.columns.encoding import Encoder
from tests.columns.helpers import fit, inputs, one, run_onnx
from tests.support import assert_close


def sales(rows=3000, seed=0):
    """The target depends on the shop and the product together, and on neither alone."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(25, 20))
    shop, product = rng.integers(25, size=rows), rng.integers(20, size=rows)
    frame = pd.DataFrame({"shop": shop, "till": rng.integers(30, size=rows), "product": product})
    return frame, effects[shop, product] + rng.normal(0, 0.3, rows)


X, Y = sales()
IDS = X.astype("category")


def paired(encoder):
    return [(column.position, pair.other) for column in encoder.layout.categories for pair in column.pairs]


def test_only_a_pair_that_tells_something_is_kept():
    encoder, _ = fit(IDS, Y)
    assert paired(encoder) == [(0, 2)]
    assert encoder.summary().splitlines()[0].endswith("; paired with product")
    assert {"shop_product_target0", "shop_product_count"} < set(encoder.input_names())
    assert paired(fit(IDS)[0]) == []


def test_a_pair_has_the_shrunken_mean_of_its_rows():
    encoder, _ = fit(IDS, Y)
    rows = pd.Series(Y - Y.mean()).groupby([X["shop"], X["product"]])
    count = rows.transform("size")
    expected = (rows.transform("sum") / (count + 3)).where(count > 1, 0)
    assert (count == 1).any()  # such a pair would give its row's target away
    assert_close(inputs(encoder, X)[:, encoder.blocks["pairs"].start], expected.to_numpy(), 1e-6)
    unknown = {"shop": [99, 0, None], "till": [0, 0, 0], "product": [0, 99, None]}
    assert not inputs(encoder, unknown, "warn")[:, encoder.blocks["pairs"].start].any()


def test_no_target_reaches_the_pairs_of_its_own_fold():
    folds = np.arange(len(X)) % 5
    (encoder, before), (_, after) = (fit(IDS, y, folds=folds) for y in (Y, np.where(folds == 0, 0, Y)))
    changed = (np.abs(before - after)[:, encoder.blocks["pairs"]] > 1e-6).any(axis=1)
    assert not changed[folds == 0].any()
    assert changed[folds != 0].mean() > 0.5


def test_held_out_targets_reach_no_training_row_but_are_used_to_predict():
    folds = np.arange(len(X)) % 10
    (encoder, before), (other, after) = (
        fit(IDS, y, folds=folds, teaches=folds > 0) for y in (Y, np.where(folds == 0, 0, Y))
    )
    assert paired(encoder) == [(0, 2)]
    assert np.array_equal(before, after)
    assert not np.allclose(inputs(encoder, X), inputs(other, X))


def test_the_pairs_are_bounded():
    rng = np.random.default_rng(0)
    codes = rng.integers(8, size=(8000, 8))
    y = sum(rng.normal(size=(8, 8))[codes[:, i], codes[:, j]] for i in range(8) for j in range(i)) / 5
    frame = pd.DataFrame(codes).astype("category")
    assert len(paired(fit(frame, y)[0])) == 16
    assert fit(frame, y, max_values=8000 * 80)[1].shape[1] <= 80


def test_only_the_commonest_keys_of_a_pair_are_stored(monkeypatch):
    monkeypatch.setattr(pairs, "_MOST_KEYS", 200)
    encoder, _ = fit(IDS, Y)
    is_stored = inputs(encoder, X)[:, encoder.blocks["pairs"].start] != 0
    count = X.groupby(["shop", "product"]).transform("size")
    assert len(encoder.layout.pairs[0].keys) == 200
    assert count[is_stored].min() >= count[~is_stored].max()


def test_a_count_rises_with_the_rows_of_other_folds():
    codes = np.repeat(np.arange(100), 2 + np.arange(100))
    folds = np.where(codes == 99, 0, np.arange(len(codes)) % 5)
    encoder, encoded = fit(one(pd.Categorical(codes)), folds=folds)
    place = encoder.blocks["counts"].start
    counts = inputs(encoder, {"c": [500, *range(100)]})[:, place]
    assert (np.diff(counts[:-1]) > 0).all()
    assert_close(encoded[codes == 99, place], np.full(101, counts[0]), 1e-6)  # in one fold, as a group is


def test_a_new_category_gets_no_count_that_training_never_saw():
    encoder, encoded = fit(one(pd.Categorical(np.arange(5000) % 100)))
    place = encoder.blocks["counts"].start
    assert inputs(encoder, {"c": [500]})[0, place] == pytest.approx(encoded[:, place].min())


@pytest.mark.parametrize("outputs", [1, 3])
def test_every_way_to_encode_agrees(outputs, tmp_path):
    frame = X.assign(till=X["shop"] * 4 + X["till"] % 4).astype(str).map("n{}".format)
    y = np.column_stack([Y + (X["till"] % 4 == X["product"] % 4), -Y, Y**2][:outputs])
    encoder, given = fit(frame, y)[0], frame[:50].copy()
    given.loc[:1, "shop"], given.loc[1:2, "product"], given.loc[3:4, "till"] = [["new", ""]] * 3
    expected = inputs(encoder, given)
    assert {(0, 2), (1, 2)} <= set(paired(encoder))
    assert np.array_equal(run_onnx(encoder, given, tmp_path), expected)
    assert np.array_equal(np.vstack([inputs(encoder, row) for row in given.to_dict("records")]), expected)
    assert np.array_equal(inputs(Encoder.decode(encoder.encode()), given), expected)


def test_a_model_learns_explains_and_keeps_a_pair(tmp_path):
    model = gpunn.TabularRegressor(effort="fast", categorical_features=X.columns, random_state=0).fit(X, Y)
    new, y = sales(500, 1)
    assert model.score(new, y) > 0.7
    shares = model.explain(new[:50])
    assert_close(shares.sum(axis=1), model.predict(new[:50]) - model.baseline_, 1e-5)
    shop, till, product = np.abs(shares).mean(axis=0)
    assert min(shop, product) > 3 * till
    model.save(tmp_path / "model")
    for copy in (gpunn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(copy.predict(new), model.predict(new))
        assert list(copy.categorical_features) == list(X)


@pytest.mark.parametrize("given", [["till"], "till", [1], np.array([1]), [False, True, False]])
def test_categorical_features_equals_a_categorical_dtype(given):
    expected = gpunn.TableEncoder().fit_transform(X.astype({"till": "category"}), Y)
    assert np.array_equal(gpunn.TableEncoder(categorical_features=given).fit_transform(X, Y), expected)


@pytest.mark.parametrize(
    ("table", "given", "message"),
    [
        (X, ["Till"], r"has \['Till'\].*'till'"),
        (X.to_numpy(), [3], "positions from 0 to 2"),
        (X.to_numpy(), ["till"], "positions from 0 to 2"),
        (X.set_axis([5, 6, 7], axis=1), [1], r"any of \[5, 6, 7\]"),
        (X, [True], "one boolean for each of the 3"),
        (X, {"till": True}, "is a dict"),
    ],
)
def test_categorical_features_must_name_columns(table, given, message):
    with pytest.raises(ValueError, match=message):
        gpunn.TableEncoder(categorical_features=given).fit(table)
