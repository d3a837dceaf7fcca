"""The made-up table that the commands are tried on, in the tests and in the manual's examples."""

import numpy as np
import pandas as pd


def houses(rows, seed=0):
    generator = np.random.default_rng(seed)
    town, area = generator.integers(0, 3, rows), generator.uniform(40, 160, rows).round(1)
    days = generator.integers(0, 700, rows)
    price = 2000 * area + 20_000 * town + 20 * days + generator.normal(0, 5000, rows)
    return pd.DataFrame(
        {
            "id": [f"h{number}" for number in range(rows)],
            "town": np.array(["Leeds", "Köln", "York"])[town],
            "area": area,
            "listed": (np.datetime64("2023-01-01") + days).astype(str),
            "price": price.round(),
        }
    )
