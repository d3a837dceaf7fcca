import argparse
import bz2
import gzip
import lzma

import pandas as pd
import pytest

from gpunn.command.table_file import open_table

duckdb = pytest.importorskip("duckdb")

NAMES = ["id", "size", "town", "price"]
ROWS = [[f"#{i}", f"{i},5", ["Köln €", 'a "b"; c\nd', ""][i % 3], str(10 * i)] for i in range(9)]


def text(rows=(NAMES, *ROWS), separator=",", end="\n"):
    def cell(value):
        return '"' + value.replace('"', '""') + '"' if set(value) & {separator, '"', "\n"} else value

    return "".join(separator.join(map(cell, row)) + end for row in rows)


def read(path, separator=None, encoding=None):
    options = argparse.Namespace(file=str(path), separator=separator, encoding=encoding)
    with open_table(options, ["price"]) as table:
        table.find("price", "--target names")
        return table.names, [row for chunk in table for row in chunk.tolist()]


EMPTY = [""] * 4
SPREADSHEET = [["price", "", "", ""], EMPTY, NAMES, *ROWS[:4], EMPTY, *ROWS[4:], EMPTY]
FORMS = {
    "clean.csv": text().encode(),
    "tabs.tsv": text(separator="\t").encode(),
    "semicolons.csv": text(separator=";").encode(),
    "mark.csv": text().encode("utf-8-sig"),
    "crlf.csv": text(end="\r\n").encode(),
    "title.csv": text([["House price, 2024"], [], NAMES, *ROWS]).encode(),
    "sep.csv": ("sep=;\n" + text(separator=";")).encode(),
    "gaps.csv": text([[], NAMES, *ROWS[:2], [], ["  "], *ROWS[2:5], NAMES, *ROWS[5:], []]).encode(),
    "spreadsheet.CSV": text(SPREADSHEET, ";", "\r\n").encode("utf-8-sig"),
    "spaces.csv": text([[f" {name} " for name in NAMES], *ROWS]).encode(),
    "a.csv.GZ": gzip.compress(text().encode()),
    "a.tsv.bz2": bz2.compress(text(separator="\t").encode()),
    "a.csv.xz": lzma.compress(text().encode()),
    "it's [1].csv": text().encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_cells(name, tmp_path):
    folder = tmp_path / "year=2024"  # not a column
    folder.mkdir()
    (folder / "it's 1.csv").write_text("what a pattern would match")
    (folder / name).write_bytes(FORMS[name])
    assert read(folder / name) == (NAMES, ROWS)


def test_zstandard(tmp_path):
    duckdb.sql("SELECT 1 AS a, 2 AS price").write_csv(str(tmp_path / "a.csv.zst"), compression="zstd")
    assert read(tmp_path / "a.csv.zst") == (["a", "price"], [["1", "2"]])


def test_thousands_of_columns_fit_within_the_memory_limit(tmp_path):
    (tmp_path / "a.csv").write_text(text([[*map(str, range(2000)), "price"], *[["1"] * 2001] * 3]))
    assert len(read(tmp_path / "a.csv")[1]) == 3


def test_what_is_skipped_is_said(tmp_path, capsys):
    (tmp_path / "a.csv").write_bytes(FORMS["spreadsheet.CSV"])
    read(tmp_path / "a.csv")
    assert capsys.readouterr().err.splitlines() == [
        "gpunn: skipped 1 row above the header: 'price'",
        "gpunn: skipped 2 empty rows",
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(encoding, tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes(text().encode(encoding))
    with pytest.raises(ValueError, match=r"is not UTF-8 text.*--encoding"):
        read(path)
    assert read(path, encoding=encoding) == (NAMES, ROWS)
    with pytest.raises(ValueError, match="--encoding nonsense is unknown"):
        read(path, encoding="nonsense")


def test_a_separator_can_be_named(tmp_path):
    (tmp_path / "a.csv").write_text("size:price\n1,5:2,5\n3,5:4,5\n")
    with pytest.raises(ValueError, match="--separator"):
        read(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv", ":") == (["size", "price"], [["1,5", "2,5"], ["3,5", "4,5"]])


@pytest.mark.parametrize("good_rows", [3, 25_000])  # within the sample that DuckDB judges by, and beyond
@pytest.mark.parametrize("end", ["1,2\n1,2,3\n", "1,2,3,4\n", '1,2,"3\n1,2,3\n', "Total\n"])
def test_no_row_is_dropped_in_silence(end, good_rows, tmp_path):
    (tmp_path / "a.csv").write_text("a,b,price\n" + "1,2,3\n" * good_rows + end)
    with pytest.raises(ValueError, match=r"Row [\d,]+ below the header|on Line|open quote") as error:
        read(tmp_path / "a.csv")
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "is empty"),
        ("a.csv", b"a,price\n", "has a header, but no rows"),
        ("a.csv", b"price,price\n1,2\n", "2 columns named 'price'"),
        ("a.csv", b"a,prise\n1,2\n", "lacks.*Is it 'prise'"),
        ("a.parquet", b"a,price\n1,2\n", "cannot be read"),
        ("a.csv.gz", b"a,price\n1,2\n", "cannot be decompressed"),
        ("a.csv.gz", gzip.compress(text([NAMES, *ROWS * 999]).encode())[:-40], "cannot be"),
        ("a.csv.xz", lzma.compress(text().encode())[:-20], "cannot be decompressed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_says_why(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


def test_parquet_keeps_its_numbers_and_its_blank_rows(tmp_path):
    pytest.importorskip("pyarrow")
    moment = pd.Timestamp("2024-01-31 09:00", tz="Asia/Tokyo")
    columns = {
        "price": pd.array([0.1, None], "Float32"),
        "id": pd.array([2**60 + 1, None]),
        "at": [moment, None],
    }
    pd.DataFrame(columns).to_parquet(tmp_path / "a.parquet", compression="zstd")
    rows = [[0.1, 2**60 + 1, "2024-01-31 00:00:00+00"], [None, None, None]]
    assert read(tmp_path / "a.parquet") == (list(columns), rows)
