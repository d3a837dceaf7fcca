"""The flags of `gpunn fit` for time order, losses and weights."""

import numpy as np
import pytest

import gpunn
from tests.command.houses import houses

HOUSES = houses(120).sort_values("listed").assign(share=np.tile([0.5, 1, 2], 40), rooms=np.arange(120) % 4)
FIT = ("fit", "houses.csv", "-o", "model", "--effort", "fast", "--device", "cpu", "--drop", "id", "--target")


@pytest.mark.parametrize(
    ("flags", "time"), [((), "auto"), (("--time", "none"), None), (("--time", "Area"), "area")]
)
def test_time(command, flags, time):
    HOUSES.to_csv("houses.csv", index=False)
    status, output, _ = command(*FIT, "price", *flags)
    assert status == 0 and gpunn.load("model").time == time
    assert ("in a backtest" in output) == (time is not None)


def test_a_loss_makes_a_regression_whose_weighted_total_adds_up(command):
    HOUSES.assign(share=HOUSES["share"].map(str).str.replace(".", ",")).to_csv(
        "houses.csv", index=False, sep=";"
    )
    flags = (
        "--loss",
        "tweedie",
        "--tweedie-power",
        1.2,
        "--weight",
        "share",
        "--time",
        "none",
        "--drop",
        "area",
    )
    status, output, _ = command(*FIT, "rooms", *flags)
    model = gpunn.load("model")
    assert status == 0 and "d2_tweedie on" in output
    assert model.tweedie_power == 1.2 and "share" not in model.feature_names_in_
    assert model.predict(HOUSES) @ HOUSES["share"] == pytest.approx(HOUSES["rooms"] @ HOUSES["share"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--time", "sold"), "--time names 'sold'"),
        (("--time", "rooms"), "is the target"),
        (("--weight", "town"), "--weight 'town' should hold numbers"),
        (("--weight", "debt"), "--weight 'debt' is missing or negative in 120 rows"),
        (("--loss", "gamma"), "Pass --loss tweedie"),
        (("--loss", "gamma", "--task", "classification"), "is for a regression"),
        (("--tweedie-power", 1.2), "needs --loss tweedie"),
        (("--loss", "quantile", "--quantile", 90), "--quantile=90"),
    ],
)
def test_a_flag_that_cannot_be_used_is_named(command, flags, message):
    HOUSES.assign(debt=-1).to_csv("houses.csv", index=False)
    status, _, errors = command(*FIT, "rooms", *flags)
    assert status != 0 and message in errors
