"""The inputs that columns become, and what they may learn from y."""

import numpy as np
import pandas as pd
import pytest

from gpunn.columns.columns import read_columns
from gpunn.columns.inputs import BLOCKS
from gpunn.columns.table import Table
from tests.columns.helpers import WHOLE, X, fit, inputs, one, shops
from tests.support import assert_close


def block(encoder, name, frame):
    return inputs(encoder, frame)[:, encoder.blocks[name]]


def correlation(a, b):
    return np.corrcoef(a, b)[0, 1]


def test_a_number_is_scaled_by_its_quartiles_and_scored_by_its_rank():
    skewed = np.interp(np.arange(1001), [0, 500, 1000], [0, 500, 5500]).round()
    encoder, _ = fit(one([*skewed, np.nan]))
    given = one([500, 500 + 3 * (skewed[750] - skewed[250]), skewed[841], np.nan])
    assert_close(block(encoder, "scaled", given)[[0, 1, 3], 0], [0, 3 / 2**0.5, 0], 1e-6)
    assert_close(block(encoder, "scores", given)[:, 0], [0, 3, 1, 0], 1e-6)
    assert_close(block(encoder, "missing", given)[:, 0], [0, 0, 0, 1])


def test_the_bins_are_piecewise_linear_and_zero_at_the_median():
    encoder, _ = fit(one([0, 10, 10, 30, 30] * 2 + [10]))
    bins = (
        block(encoder, "piecewise_linear", one([-5, 5, 10, 15, 99])) / encoder.columns[0].parts["value"].gain
    )
    assert_close(bins, [[-1, 0], [-0.5, 0], [0, 0], [0, 0.25], [0, 1]], 1e-6)


def test_bins_count_most_where_a_line_fits_worst():
    a, b, c = np.random.default_rng(0).normal(size=(3, 2000))
    frame = pd.DataFrame({"line": a, "bend": b, "noise": c})
    encoder, encoded = fit(frame, 3 * a + np.abs(b))
    line, bend, noise = (column.parts["value"].gain for column in encoder.columns)
    assert bend > 10 * max(line, noise)
    assert_close(inputs(encoder, frame), encoded, 0)


@pytest.mark.parametrize("wild", [[1e300, -1e18, np.inf, -np.inf], [1.7e308, -1.7e308, 5e-324, 0]])
def test_outliers_neither_squash_the_rest_nor_give_large_inputs(wild):
    encoder, encoded = fit(one(np.append(wild, X)))
    assert np.abs(encoded).max() < 4
    assert encoded[4:, encoder.blocks["scaled"]].std() > 0.5


@pytest.mark.parametrize("unit", [1e-20, 1e20, 5e307])
@pytest.mark.parametrize("values", [X, np.where(X > 1, X, 0)], ids=["spread", "mostly zeros"])
def test_the_scaled_value_is_near_one_in_any_unit(values, unit):
    encoder, encoded = fit(one(values * unit))
    assert np.isfinite(encoded).all()
    assert 0.2 < encoded[:, encoder.blocks["scaled"]].std() < 3


def test_a_large_offset_keeps_its_detail():
    y = np.random.default_rng(0).normal(size=40)[WHOLE]
    encoder, encoded = fit(one(WHOLE + 10**12), y)
    assert encoder.columns[0].value_encodings
    assert_close(encoded, fit(one(WHOLE), y)[1], 1e-5)


def test_blocks_tile_the_inputs_and_each_input_knows_its_column():
    frame, y = shops()
    encoder, _ = fit(frame, y)
    whole = inputs(encoder, frame)
    assert [name for name in BLOCKS if not whole[:, encoder.blocks[name]].size] == ["pairs", "text"]
    for position, name in enumerate(frame):
        changed = inputs(encoder, frame.assign(**{name: frame[name].to_numpy()[::-1]})) != whole
        assert np.array_equal(changed.any(axis=0), encoder.sources == position)


def test_many_categories_get_a_shrunken_mean_target_from_the_other_folds():
    categories, folds = np.arange(500) % 100, np.arange(500) // 100
    y = np.where(categories == 0, 1 + folds, 0.0)
    encoder, encoded = fit(one([f"shop{category}" for category in categories]), y, folds=folds)
    assert encoded.shape[1] == 66
    assert encoded[0, 0] == pytest.approx((14 - 4 * 14 / 400) / (4 + 10))
    assert inputs(encoder, {"c": "shop0"})[0, 0] == pytest.approx((15 - 5 * 15 / 500) / (5 + 10))
    assert not np.delete(inputs(encoder, {"c": ["a new shop", None]}), encoder.blocks["counts"], axis=1).any()


def test_a_number_with_two_values_has_one_input():
    encoder, encoded = fit(pd.DataFrame({"flag": np.arange(90) % 2, "size": np.arange(90) % 3}), bins=0)
    assert encoder.input_names() == ["size_score", "flag", "size"]
    assert encoded[0, 1] < encoded[1, 1]


def test_a_held_out_rows_target_reaches_no_rows_inputs():
    (frame, y), folds = shops(), np.arange(1500) % 5
    changed = np.where(folds == 0, y + np.random.default_rng(0).normal(size=1500) / 10, y)
    (encoder, before), (other, after) = (fit(frame, t, folds=folds, teaches=folds > 0) for t in (y, changed))
    own = np.ones(encoder.n_inputs, bool)
    own[encoder.blocks["value_encoding"]] = False  # whose scale is set on all the rows
    own[encoder.blocks["piecewise_linear"]] = False  # whose gains are set on other rows' inputs
    assert_close(after[:, own], before[:, own], 1e-6)
    assert not np.allclose(inputs(other, frame)[:, own], inputs(encoder, frame)[:, own])
    for a, b in zip(before[folds == 0].T[~own], after[folds == 0].T[~own]):
        assert correlation(a, b) > 0.9999


def test_groups_that_are_held_out_together_learn_nothing_of_their_own():
    group = np.arange(1000) % 100
    frame = pd.DataFrame({"category": [f"g{g}" for g in group], "number": group})
    encoder, encoded = fit(frame, np.random.default_rng(0).normal(size=100)[group], folds=group % 5)
    assert_close(encoded[:, encoder.blocks["target_encoding"]], np.zeros((1000, 1)), 1e-9)
    assert not encoder.columns[1].value_encodings


def test_missing_targets_teach_nothing():
    frame, y = shops()
    both = np.column_stack([y, np.where(np.arange(1500) % 2, np.nan, y), np.full(1500, np.nan)])
    encoder, encoded = fit(frame, both)
    whole, half, none = encoder.columns[1].target_encoding.T
    assert np.isfinite(encoded).all()
    assert correlation(whole, half) > 0.9
    assert not none.any()


def test_an_exact_value_gets_an_input_only_where_it_tells_something():
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(1461, size=4000), "D")
    frame = pd.DataFrame({"day": days, "noise": rng.integers(50, size=4000)})
    encoder, _ = fit(frame, 3.0 * days.day.isin([4, 25]) + rng.normal(size=4000))
    assert encoder.input_names()[encoder.blocks["value_encoding"]] == ["day_day_of_year_target0"]
    later = {"day": ["2023-12-25", "2024-12-25", "2024-12-24"], "noise": [1, 1, 1]}
    christmas, in_a_leap_year, eve = block(encoder, "value_encoding", later)[:, 0]
    assert christmas == in_a_leap_year > eve + 1


def test_an_exact_value_matches_in_either_precision_and_a_new_one_gives_zero():
    frame, y = shops()
    encoder, _ = fit(frame[["route"]], y)
    expected = block(encoder, "value_encoding", frame)
    assert expected.all()
    assert_close(block(encoder, "value_encoding", frame.astype({"route": "float32"})), expected, 0)
    assert not block(encoder, "value_encoding", {"route": [0.15, None]}).any()


def test_a_long_table_gets_fewer_inputs_and_keeps_every_column():
    frame, y = shops()
    assert fit(frame, y)[1].shape[1] > 100
    encoder, encoded = fit(frame, y, max_values=1500 * 40)
    assert encoded.shape[1] <= 40
    assert set(encoder.sources) == set(range(6))


def test_copies_of_a_row_are_told_apart_from_the_rest_whatever_their_id():
    rows = pd.DataFrame({"x": [1, np.nan, 1, np.nan, 1] * 6, "c": list("ababb") * 6})
    columns = read_columns(Table(rows.assign(id=[f"u{row}" for row in range(30)])))
    assert columns.row_ids()[:5].tolist() == [1, 2, 1, 2, 0]
    assert_close(np.exp(columns.log_chances()[:2]), [0.6 * 0.4, 0.4 * 0.6])
