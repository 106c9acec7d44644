from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import torch

from skmeta.data.fingerprints import canonical_id

NOON = "2024-03-01T12:00"
SPELLINGS = [
    ["cust7", "Cust7", " CUST7\t", "cust 7", "cust\u00a07", "\ufeffcust7", b"cust7"],
    [1, 1.0, "1", " 1", "1.0", "001", np.uint8(1), np.float32(1), Decimal("1.00"), (1,)],
    [2, torch.tensor(2)],
    [0.1, "0.1", np.float32(0.1)],
    ["0.10"],
    [2**62, str(2**62)],
    [2**62 + 1],
    ["1 23", "1  23"],
    ["12 3"],
    ["caf\u00e9", "CAFE\u0301"],
    ["cafe"],
    [("Paris", 1), ("paris ", "1")],
    [(1, "paris")],
    [UUID(int=255), str(UUID(int=255)).upper()],
    [date(2024, 3, 1), datetime(2024, 3, 1), "2024-03-01", np.datetime64("2024-03")],
    [
        *(np.datetime64(NOON, unit) for unit in ("h", "s", "us", "ns")),
        *(pd.Timestamp(NOON).as_unit(unit) for unit in ("s", "ns")),
        pd.Timestamp(NOON, tz=UTC).tz_convert(timezone(timedelta(hours=9))),
        datetime(2024, 3, 1, 13, tzinfo=timezone(timedelta(hours=1))),
        "2024-03-01 12:00:00",
    ],
    [pd.Timestamp(NOON) + pd.Timedelta(1, "ns")],
    ["2024-13-45"],
    [timedelta(days=1), np.timedelta64(24, "h"), pd.Timedelta(days=1).as_unit("ns")],
    [np.timedelta64(1, "Y"), np.timedelta64(12, "M")],
    [frozenset({1})],
]


def test_the_spellings_of_one_id_share_a_key_that_no_other_id_has():
    keys = [{canonical_id(name) for name in names} for names in SPELLINGS]
    assert [found for found in keys if len(found) > 1] == []
    assert len(set.union(*keys)) == len(SPELLINGS)


def test_keys_stay_as_saved_models_hold_them():
    names = ["Cust 7", 1.0, ("A", 2), np.datetime64(NOON, "ns"), timedelta(minutes=1)]
    assert list(map(canonical_id, names)) == ["cust7", "1", ("a", "2"), NOON, "60.0 seconds"]
