import json

import pytest

from bench import accuracy
from tests.support import DATA, needs_data


def test_ratios_are_taken_table_by_table():
    errors_and_seconds = [((1, 10), (0.5, 1)), ((10, 1), (80, 0.4))]
    results = [
        {name: {"error": error, "seconds": seconds} for name, (error, seconds) in zip("ab", table)}
        for table in errors_and_seconds
    ]
    assert accuracy.ratios(results)[-1] == "| b | 2.000 | 4.250 | 1 of 2 | 0.20 | 0.13 |"


@needs_data
def test_a_peer_is_run_once_and_gpunn_every_time(tmp_path, capsys, monkeypatch):
    options = f"--tables penguins --contenders scikit-learn fast --show score --peers {tmp_path / 'peers'}"
    accuracy.main([str(DATA), *options.split()])
    header, _, row = capsys.readouterr().out.splitlines()[:3]
    assert header == "| Table | scikit-learn | fast |"
    assert all(float(cell.split()[0]) > 0.9 for cell in row.split("|")[2:4])
    assert list(json.loads((tmp_path / "peers").read_text("utf-8"))) == ["penguins, scikit-learn, 1 seed(s)"]

    monkeypatch.setitem(accuracy.CONTENDERS, "scikit-learn", None)
    accuracy.main([str(DATA), *options.split()])
    assert capsys.readouterr().out.splitlines()[2].split("|")[2] == row.split("|")[2]


def test_a_missing_file_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        accuracy.main([str(tmp_path), "--tables", "housing"])
    assert "housing.csv is missing" in capsys.readouterr().err


@needs_data
def test_trees_get_ids_as_categories_dates_in_parts_and_text_as_topics():
    def kinds(name):
        split = accuracy.READERS[name](DATA)
        ready = accuracy._for_trees(split.X[:500], split.ids)(split.X_test[:5])
        return ready.shape[1], ready.select_dtypes("category").shape[1]

    assert kinds("amazon-access") == (9, 9)
    assert kinds("houston-delays") == (10, 5)
    assert kinds("game-sales") == (68, 3)
