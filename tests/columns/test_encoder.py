"""Finding columns again, rows as dicts, and stored forms."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest

from gpunn.columns.cells import plain
from gpunn.columns.encoding import Encoder
from gpunn.columns.readers import CategoryReader
from gpunn.columns.table import Table
from gpunn.storage import files
from tests.columns.helpers import DAYS, ROWS, WHOLE, fit, inputs, one, shops
from tests.support import ROOT, assert_close, run_python

pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

FRAME = shops(40, 1)[0]
COLOURS = "red", "green", "blue"
NOTES = [f"the {COLOURS[n % 3]} one is number {n}" for n in range(ROWS)]


@pytest.fixture(scope="module")
def encoder():
    return fit(*shops())[0]


@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.iloc[:, ::-1].assign(extra=[[1]] * len(frame)),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.to_dict("list"),
        lambda frame: dict(frame.set_axis(frame.index[::-1]).items()),
        lambda frame: {name: column.to_numpy() for name, column in frame.items()},
        pl.from_pandas,
        pa.Table.from_pandas,
        pa.RecordBatch.from_pandas,
    ],
)
def test_every_container_gives_the_same_bits_for_any_number_of_rows(encoder, convert, rows):
    assert_close(inputs(encoder, convert(FRAME[:rows])), inputs(encoder, FRAME)[:rows], 0)


def test_a_small_frame_of_dates_alone_is_read_as_dates():
    frame = pd.DataFrame(np.column_stack([DAYS.to_numpy("M8[ns]")] * 2))
    encoder, expected = fit(frame)
    for given in (frame[:2], frame[:2].copy()):
        assert_close(inputs(encoder, given), expected[:2], 0)


def test_one_row_of_a_frame_keeps_each_cell_whatever_dtype_stands_beside_it():
    large, day = 2**60 + 1, pd.Timestamp("2024-01-31 12:00")
    cells = [(large, "int64"), (large, "Int64"), (large, "int64[pyarrow]"), (large, "category")]
    cells += [(0.5, "float32"), (0.5, "Sparse[float]"), (True, "bool"), ("a", "str"), ("a", "object")]
    cells += [(day, "datetime64[ns]"), (day.tz_localize("UTC"), None), (None, "Int64"), (None, "category")]
    for pair in itertools.product(cells, repeat=2):
        frame = pd.DataFrame({i: pd.Series([cell], dtype=dtype) for i, (cell, dtype) in enumerate(pair)})
        (row,) = Table(frame).cells_by_row([0, 1])
        assert list(map(plain, row)) == [cell for cell, _ in pair], pair


def test_a_key_that_only_some_dicts_lack_is_a_missing_value(encoder):
    first, second = FRAME[:2].to_dict("records")
    lacking = {name: value for name, value in first.items() if name != "size"}
    assert_close(inputs(encoder, [lacking, second])[:1], inputs(encoder, first | {"size": None}), 0)
    with pytest.raises(ValueError, match=r"lacks the columns \['size'\]"):
        inputs(encoder, lacking)
    with pytest.raises(ValueError, match="'size' has cells that are not one value"):
        inputs(encoder, first | {"size": [1, 2]})


@pytest.mark.parametrize("key", ["Size", "size ", "sise"])
@pytest.mark.parametrize("rows", [2, 40])
def test_a_misspelled_key_in_one_dict_is_refused(encoder, key, rows):
    records = [row | {"request": 7} for row in FRAME[:rows].to_dict("records")]
    size = records[1].pop("size")
    inputs(encoder, records)  # a key that is merely absent is a missing value, even beside an extra one
    records[1][key] = size
    with pytest.raises(ValueError, match=f"Row 1 of X has the key '{key}' and lacks 'size'"):
        inputs(encoder, records)


def test_a_key_in_another_case_is_refused_at_fit():
    with pytest.raises(ValueError, match="Row 2 of X has the key 'Price' and lacks 'price'"):
        fit([{"price": 1}, {"price": 2}, {"Price": 3}])


def test_a_series_is_one_row(encoder):
    assert_close(inputs(encoder, FRAME.iloc[7]), inputs(encoder, FRAME)[7:8], 0)
    with pytest.raises(ValueError, match=r"the column 'size', not a table or a row.*to_frame"):
        inputs(encoder, FRAME["size"])


def test_columns_are_matched_by_name_whatever_its_type(tmp_path):
    names = [0, "a.b", ("t", np.nan), np.nan, pd.Timestamp("2024-01-01"), pd.Period("2024-01"), None]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 7)), columns=pd.Index(names, dtype=object))
    encoder, expected = fit(frame)
    files.write(tmp_path / "encoder", encoder.encode())
    encoder = Encoder.decode(files.read(tmp_path / "encoder"))
    assert_close(inputs(encoder, frame.iloc[:, ::-1].assign(extra="x")), expected)
    assert_close(inputs(encoder, frame.rename(columns={0: "0"})), expected)
    with pytest.raises(ValueError, match=r"lacks the columns \['a.b'\]"):
        inputs(encoder, frame.rename(columns={"a.b": "b"}))
    with pytest.warns(UserWarning, match="matched by position"):
        assert_close(inputs(encoder, frame.to_numpy()), expected)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "several columns named 'a'"),
        (one([]), r"shape \(0, 1\)"),
        ({}, r"shape \(1, 0\)"),
        ({"a": [1, 2], "b": [1]}, "'b' has 1 values and column 'a' has 2"),
        ([{"a": 1}, [2]], r"Row 1 of X is \[2\]"),
        (one([f"u{row}" for row in range(ROWS)]), "(?s)no column to learn from.*'c' is left out"),
    ],
)
def test_a_table_with_nothing_to_read_is_refused(frame, message):
    with pytest.raises(ValueError, match=message):
        fit(frame)


@pytest.mark.parametrize("width", [20, 200])
def test_each_column_and_each_of_its_categories_is_read_once_however_wide_the_table(width, monkeypatch):
    frame = pd.DataFrame({f"c{i}": [f"v{n}" for n in np.tile(WHOLE, 5)] for i in range(width)})
    encoder, calls = fit(frame)[0], []
    inputs(encoder, frame[:1])
    for owner, name in ((Table, "column"), (CategoryReader, "read_cell")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, m=method: calls.append(m.__name__) or m(*given))
    inputs(encoder, frame)
    assert (calls.count("column"), calls.count("read_cell")) == (width, 40 * width)


def test_stored_forms_give_the_same_bits_without_pandas(tmp_path):
    frame, y = shops(ROWS * 5)
    frame = frame.assign(note=NOTES * 2 + [f"{note}, again and {i}" for i, note in enumerate(NOTES * 3)])
    encoder, _ = fit(frame.assign(same=1), y)
    files.write(tmp_path / "encoder", encoder.encode())
    for copy in (Encoder.decode(files.read(tmp_path / "encoder")), pickle.loads(pickle.dumps(encoder))):
        assert_close(inputs(copy, frame), inputs(encoder, frame), 0)
        assert copy.summary() == encoder.summary()
    row = {
        "size": 2,
        "shop": "Shop1",
        "sold": "3 Feb 1968",
        "route": "0,5",
        "town": "",
        "new": True,
        "note": "red",
    }
    code = f"""
        import sys
        sys.modules["pandas"] = sys.modules["polars"] = sys.modules["pyarrow"] = None
        from gpunn.storage import files
        from gpunn.columns.encoding import Encoder
        print(Encoder.decode(files.read("encoder")).transform({row!r}, "").tolist())
    """
    assert run_python(code, cwd=tmp_path).strip() == str(inputs(encoder, row).tolist())


def test_the_stored_form_has_the_documented_fields():
    frame, y = shops(ROWS * 5)
    encoded = fit(frame.assign(note=[f"{note} {i}" for i, note in enumerate(NOTES * 5)]), y)[0].encode()
    size, _, sold, route, *_, note = encoded["columns"]
    parts = [
        encoded,
        *encoded["columns"],
        size["spelling"],
        sold["spelling"],
        size["profile"],
        size["parts"]["value"],
    ]
    fields = {name for part in [*parts, route["value_encodings"][0], note["terms"]] for name in part}
    page = (ROOT / "docs" / "file-format.md").read_text("utf-8")
    assert [name for name in fields if f"`{name}`" not in page] == []


def test_the_summary_has_a_line_for_each_column():
    columns = {"price": [f"{n},5 €" for n in WHOLE], "day": DAYS.strftime("%m/%d/%Y"), "two\nlines": "a"}
    columns |= {
        "town": ["a", "b", "c", "d", None] * 40,
        "x": np.where(WHOLE < 4, np.nan, WHOLE),
        "note": NOTES,
    }
    assert fit(pd.DataFrame(columns))[0].summary().splitlines() == [
        "price         numbers: 0.5 to 39.5, in €, decimal comma",
        "day           dates: 2023-01-01 to 2023-09-15, month first",
        "'two\\nlines'  left out: it is constant",
        "town          categories: 'a', 'b', 'c' and 1 more",
        "x             numbers: 4 to 39, 10% missing",
        "note          text: 15 words and pairs of words",
    ]


@pytest.mark.parametrize("rows", [3, 200])
def test_structured_arrays_and_tensors_are_read_by_column(rows):
    torch = pytest.importorskip("torch")
    frame = pd.DataFrame({"a": np.arange(200.0), "b": ["x", "y"] * 100})
    encoder, encoded = fit(frame)
    tensors = {"a": torch.arange(rows).bfloat16(), "b": list(frame["b"][:rows])}
    for table in (frame[:rows].to_records(index=False), tensors):
        assert_close(inputs(encoder, table), encoded[:rows], 0)


def test_what_is_not_yet_a_table_is_told_how_to_become_one():
    with pytest.raises(ValueError, match=r"'train\.csv', not a table.*read_csv"):
        fit("train.csv")
    with pytest.raises(TypeError, match=r"collect\(\)"):
        fit(pl.LazyFrame({"a": [1, 2]}))
