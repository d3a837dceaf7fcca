"""Which names and cells the commands find in a file."""

import argparse
import bz2
import datetime as dt
import gzip
import io
import lzma
import os
import pickle
import threading
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

pa = pytest.importorskip("pyarrow")

import pyarrow.parquet as pq  # noqa: E402

from gpunn.command import arguments, arrow_formats  # noqa: E402
from gpunn.command.table_file import open_table  # noqa: E402

NAMES = ["id", "size", "town", "price"]
ROWS = [[f"#{i}", f"{i},5", ["Köln €", 'a "b";\tc\nd', None][i % 3], str(10 * i)] for i in range(9)]
FRAME = pd.DataFrame(ROWS, columns=NAMES)


def text(rows=(NAMES, *ROWS), separator=",", end="\n"):
    def cell(value):
        return '"' + value.replace('"', '""') + '"' if set(value) & {separator, '"', "\n"} else value

    return "".join(separator.join(cell(value or "") for value in row) + end for row in rows)


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def workbook(**sheets):
    with pd.ExcelWriter(content := io.BytesIO(), engine="xlsxwriter") as writer:
        for name, rows in sheets.items():
            pd.DataFrame(rows, dtype=object).to_excel(writer, sheet_name=name, header=False, index=False)
    return content.getvalue()


def opened(path, *flags, expected=("price",)):
    arguments.add_reading(parser := argparse.ArgumentParser())
    return open_table(parser.parse_args(flags, argparse.Namespace(file=str(path))), expected)


@pytest.fixture
def read(tmp_path):
    """Gives the names and the rows of a file with this content."""

    def read(content, *flags, name="table", expected=("price",)):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with opened(tmp_path / name, *flags, expected=expected) as table:
            table.find_all(expected, "--target names")
            return table.names, [
                list(row) for row in zip(*(one.to_pylist() for one in table.whole().columns))
            ]

    return read


EMPTY = [""] * 4
FORMS = {
    "clean": text(),
    "tabs": text(separator="\t"),
    "semicolons": text(separator=";"),
    "bars": text(separator="|"),
    "byte-order mark": text().encode("utf-8-sig"),
    "crlf": text(end="\r\n"),
    "mixed line ends": text([NAMES], end="\r\n") + text(ROWS[:3], end="\r") + text(ROWS[3:]),
    "title": text([["House price, 2024"], [], NAMES, *ROWS]),
    "title that is the target": text([["price", "", "", ""], EMPTY, NAMES, *ROWS], ";", "\r\n"),
    "detail that names the target": text([["Measure", "price", "", ""], NAMES, *ROWS], ";"),
    "sep line": "sep=;\n" + text(separator=";"),
    "empty lines": text([[], NAMES, [], *ROWS[:2], [], ["  "], *ROWS[2:5], NAMES, *ROWS[5:], []]),
    "spaces": text([[f" {name} " for name in NAMES], *ROWS]),
    "separator after the rows": text([NAMES]) + text(ROWS, end=",\n"),
    "gzip": gzip.compress(text().encode()),
    "bzip2": bz2.compress(text(separator="\t").encode()),
    "xz": lzma.compress(text().encode()),
    "zstandard": pa.compress(text().encode(), "zstd", asbytes=True),
    "zip": zipped({"data/": "", "data/a.csv": text(), "__MACOSX/data/._a.csv": "x", ".DS_Store": "x"}),
    "parquet": FRAME.to_parquet(compression="gzip"),
    "zipped parquet": zipped({"a": FRAME.to_parquet()}),
    "json lines": FRAME.to_json(orient="records", lines=True),
    "compressed json lines": gzip.compress(FRAME.to_json(orient="records", lines=True).encode()),
    "workbook": workbook(notes=[["Read me"]], houses=[["Houses", "", "", ""], EMPTY, NAMES, *ROWS]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_cells_under_any_name(form, read):
    assert read(FORMS[form], name="it's [1].csv") == (NAMES, ROWS)


@pytest.mark.skipif(os.name != "posix", reason="makes a named pipe")
@pytest.mark.parametrize("form", ["gzip", "parquet"])
def test_a_pipe_is_read(form, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[FORMS[form]], daemon=True).start()
    with opened(pipe) as table:
        assert table.whole()["price"].to_pylist() == FRAME["price"].tolist()


@pytest.mark.parametrize("before", [0, 500])  # among the rows that settle the separator, and beyond them
@pytest.mark.parametrize(
    "notes", [['"Like new', "ok", 'screen 40"'], ['"Rose" cottage'], ['"open', "ok"], ["a,b,c,d,e,f"] * 3]
)
def test_a_tsv_without_quoting_keeps_its_rows_and_quotes(notes, before, read):
    rows = [[str(number), note] for number, note in enumerate(["ok"] * before + notes)]
    assert read("price\tnote\n" + "".join(f"{a}\t{b}\n" for a, b in rows))[1] == rows


@pytest.mark.parametrize("note", ['40" screen', "two\nlines", "a\ttab"])
def test_a_tsv_with_quoting_is_read_as_it_was_written(note, read):
    rows = [["1", "ok"]] * 500 + [["2", note]]
    assert read(pd.DataFrame(rows, columns=["price", "note"]).to_csv(sep="\t", index=False))[1] == rows


@pytest.mark.parametrize("separator", ",;\t")
def test_a_header_cell_may_wrap(separator, read):
    assert read(text([["net\nprice", "a"], ["1", "2"]], separator), expected=["Net price"])[1] == [["1", "2"]]


def test_a_row_of_missing_values_is_a_row(read):
    frame = pd.DataFrame({"a": [None, "1", None, "2", None], "price": [None, "3", None, "4", None]})
    rows = [[None, None], ["1", "3"], [None, None], ["2", "4"], [None, None]]
    assert read(frame.to_csv(index=False))[1] == rows
    assert read(frame.to_csv(index=False, sep="\t"))[1] == rows
    assert read(frame[["price"]].to_csv(index=False))[1] == [row[1:] for row in rows]
    assert read("price\n\n1\n\nprice\n2\n")[1] == [[None], ["1"], [None], ["price"], ["2"]]


def test_one_control_character_does_not_make_a_file_binary(read):
    assert read("a,price\nb\0,1\n")[1] == [["b\0", "1"]]


def test_decimal_commas_are_not_separators(read):
    assert read("a;price\n1,5;2,5\n3,5;4,5\n")[1] == [["1,5", "2,5"], ["3,5", "4,5"]]
    assert read("1,5;2,5\n3,5;4,5\n", expected=())[1] == [["1,5", "2,5"], ["3,5", "4,5"]]
    assert read("price\n1,5\n2\n")[1] == [["1,5"], ["2"]]
    assert read("size, m;price, €\n1,5;2,5\n", expected=["price, €"])[1] == [["1,5", "2,5"]]


def test_a_separator_can_be_named(read):
    with pytest.raises(ValueError, match="--separator"):
        read("size:price\n1,5:2,5\n")
    assert read("size:price\n1,5:2,5\n", "--separator", ":") == (["size", "price"], [["1,5", "2,5"]])
    with pytest.raises(ValueError, match="Give one character"):
        read("size::price\n1::2\n", "--separator", "::")


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("1.5,2\n3,4\n", 2),
        (",,5\n1,2,3\n", 2),
        ("red,big\nblue,big\n", 2),
        ("a,b\n3,4\n", 1),
        ("0,1\n3.5,4\n", 1),
        (",0,1\n0,3.5,4\n", 1),
        ("0,1\n3,4\n", None),
        ("colour,size\nblue,big\n", None),
    ],
)
def test_with_no_names_to_expect_the_first_row_is_judged_by_its_cells(content, rows, read):
    if rows is None:
        with pytest.raises(ValueError, match="--header or --no-header"):
            read(content, expected=())
    else:
        assert len(read(content, expected=())[1]) == rows
    assert len(read(content, "--no-header", expected=())[1]) == 2


def test_what_is_skipped_is_said_once(tmp_path, capsys):
    (tmp_path / "a.csv").write_text(text([["Houses"], NAMES, *ROWS, NAMES, *ROWS]), "utf-8")
    with opened(tmp_path / "a.csv") as table:
        assert len(table.whole()) == len(table.whole()) == 18
    assert capsys.readouterr().err.splitlines() == [
        "gpunn: skipped 1 row above the header: 'Houses'",
        "gpunn: skipped 1 repeated header",
    ]


@pytest.mark.parametrize("form", ["clean", "json lines"])
@pytest.mark.parametrize(
    ("encoding", "message"),
    [("cp1252", "is not UTF-8 text.*--encoding"), ("utf-16", "is UTF-16 text. Pass --encoding utf-16")],
)
def test_another_encoding_must_be_named(form, encoding, message, read):
    content = FORMS[form].replace("\\u00f6", "ö").encode(encoding)
    with pytest.raises(ValueError, match=message):
        read(content)
    assert read(content, "--encoding", encoding) == (NAMES, ROWS)
    with pytest.raises(ValueError, match="--encoding nonsense is unknown"):
        read(content, "--encoding", "nonsense")


@pytest.mark.parametrize("good_rows", [3, 500])
@pytest.mark.parametrize(
    "end", ["1,2\n1,2,3\n", "1,2,3,4\n", '1,2,"3\n1,2,3\n', '1,2,"3\n1,2,"3"\n', "End\n"]
)
def test_no_row_is_dropped_in_silence(end, good_rows, read):
    with pytest.raises(ValueError, match=f"Row {good_rows + 1} below the header|on line {good_rows + 2} "):
        read("a,b,price\n" + "1,2,3\n" * good_rows + end)


def feather():
    FRAME.to_feather(content := io.BytesIO())
    return content.getvalue()


BAD_FILES = {
    "is empty": b"",
    "has a header, but no rows": b"a,price\n",
    "2 columns named 'price'": b"price,price\n1,2\n",
    "lacks.*Is it 'prise'": b"a,prise\n1,2\n",
    "looks like data: put a header": b"1,2\n3,4\n",
    "cut short: Compressed": gzip.compress(text([NAMES, *ROWS * 999]).encode())[:-40],
    "cut short: Compressed file": lzma.compress(text().encode())[:-20],
    "cut short: Parquet": FORMS["parquet"][:-20],
    "cut short: File is not a zip": FORMS["workbook"][:-50],
    "holds 'a.csv', 'b.csv'. Unpack": zipped({"a.csv": text(), "b.csv": text()}),
    "is not a workbook": zipped({"[Content_Types].xml": "", "word/document.xml": ""}),
    "is one JSON array": FRAME.to_json(orient="records"),
    "is one object of columns": FRAME.to_json(),
    "not JSON lines: line 1 reads '{'": FRAME.to_json(indent=2),
    "not JSON lines: line 2 reads": '{"price": 1}\n{"price": \n',
    "not JSON lines: line 1 reads '//": '// sales\n{"price": 1}\n',
    "have 'Prise' for 'price'": '{"price": 1}\n{"Prise": 2}\n',
    "is a web page": FRAME.to_html(),
    "is a pickle": pickle.dumps(FRAME),
    "is an Arrow": feather(),
    "binary data, or text in an encoding": text().encode("utf-16-le"),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_says_why_in_one_line(message, read):
    with pytest.raises(ValueError, match=message) as error:
        read(BAD_FILES[message])
    assert "\n" not in str(error.value)


def test_a_workbooks_cells_keep_their_types(read):
    day, moment = dt.datetime(2024, 1, 31), dt.datetime(2024, 2, 1, 9, 30)
    names = ["price", 2024, "at", "sold", "code", "mixed"]
    rows = [[850, 1.5, day, True, "007", 1], [None] * 6, [-1, 2, moment, False, "12", "n/a"]]
    found = read(workbook(one=[names, *rows]))
    rows[0][-1], rows[2][1] = "1", 2.0
    assert repr(found) == repr(([str(name) for name in names], rows))


def test_one_of_several_sheets_must_be_named(read):
    content = workbook(Train=[["a", "price"], [1, 2]], Test=[["a", "price"], [3, 4]])
    with pytest.raises(ValueError, match=r"has the sheets 'Train', 'Test'.*--sheet"):
        read(content)
    assert read(content, "--sheet", "test")[1] == [[3, 4]]
    with pytest.raises(ValueError, match="--sheet names 'x', but"):
        read(content, "--sheet", "x")
    with pytest.raises(ValueError, match="--sheet is for a workbook"):
        read(text(), "--sheet", "x")


def test_any_json_line_may_widen_a_type_or_add_a_key(read, monkeypatch):
    monkeypatch.setattr(arrow_formats, "_CHUNK_CELLS", 1)
    first = '{"price": 1, "id": 1, "long": 1, "at": "2024-01-31T09:00+09:00"}\n'
    last = f'\n{{"price": 1.5, "id": {2**63 + 5}, "long": {10**30 + 1}, "late": true}}\n'
    names, rows = read(first * 300 + last)
    assert names == ["price", "id", "long", "at", "late"]
    assert rows[0] == [1, 1, "1", "2024-01-31T09:00+09:00", None]
    assert rows[300:] == [[1.5, 2**63 + 5, str(10**30 + 1), None, True]]


def test_parquet_gives_the_types_that_were_saved(tmp_path):
    frame = pd.DataFrame(
        {
            "price": [Decimal("1234567890123456789.01"), None],
            "id": pd.array([2**63 + 1, None], "UInt64"),
            "at": [pd.Timestamp("2024-01-31 09:00", tz="Asia/Tokyo"), None],
            "wait": pd.to_timedelta([90, None], "s"),
            "month": pd.PeriodIndex(["2024-01", None], freq="M"),
            "code": pd.Categorical(["10115", None]),
            "shop": pd.Categorical([7, 9]),
            "hash": [b"\xff", None],
        }
    )
    frame.to_parquet(tmp_path / "a")
    with opened(tmp_path / "a") as table:
        pd.testing.assert_frame_equal(table.whole().to_pandas(), frame)


def test_a_folder_of_parts_is_one_table_in_their_order(tmp_path):
    for number in range(12):
        folder = tmp_path / f"shop=0{number // 6}"
        folder.mkdir(exist_ok=True)
        columns = {"price": [number if number < 11 else 11.5]} | ({"late": ["x"]} if number == 11 else {})
        pq.write_table(pa.table(columns), folder / f"part.{number}.parquet")
        (folder / f".part.{number}.crc").write_text("x")
    (tmp_path / "_SUCCESS").touch()
    with opened(tmp_path) as table:
        assert table.whole().to_pydict() == {
            "price": [*range(11), 11.5],
            "shop": ["00"] * 6 + ["01"] * 6,
            "late": [None] * 11 + ["x"],
        }
    (tmp_path / "notes.txt").write_text("x")
    with pytest.raises(ValueError, match=r"'notes.txt' in it is not Parquet"), opened(tmp_path):
        pass
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="include old rows"), opened(tmp_path):
        pass


@pytest.mark.parametrize("form", ["csv", "parquet", "json"])
def test_chunks_and_the_sample_are_bounded_in_rows_and_in_bytes(form, tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_formats, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(arrow_formats, "_CHUNK_BYTES", 30_000)
    for length, most in ((1, 128), (1000, 31)):
        frame = pd.DataFrame({"price": range(2000), "body": [f"{i}{'x' * length}" for i in range(2000)]})
        options = {"orient": "records", "lines": True} if form == "json" else {"index": False}
        getattr(frame, f"to_{form}")(tmp_path / "a", **options)
        with opened(tmp_path / "a") as table:
            assert most / 2 < max(map(len, table)) <= most
            sample, rows = table.sample()
        drawn = np.array(sample["price"].to_pylist(), int)
        assert rows == 2000
        assert most / 2 < len(drawn) <= most
        assert (np.diff(drawn) > 0).all()
        assert 700 < drawn.mean() < 1300
