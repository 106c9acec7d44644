"""From a CSV file of orders to a certified, saved model of what each customer keeps spending."""

import tempfile
from pathlib import Path

import pandas as pd

import skmeta
from skmeta.datasets import make_orders

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    orders, returned = make_orders(200, random_state=0)
    orders.assign(kept=orders["price"] * ~returned).to_csv(folder / "orders.csv", index=False)

    table = pd.read_csv(folder / "orders.csv")
    kept = table.pop("kept")
    is_past = table["date"] < "2024-11-01"
    model = skmeta.GroupedRegressor("customer", order="date", random_state=0)
    print(model.fit(table[is_past], kept[is_past]).certificate_(0.05))
    skmeta.save(model, folder / "model.safetensors")

    model = skmeta.load(folder / "model.safetensors")
    print(f"R² on the last two months: {model.score(table[~is_past], kept[~is_past]):.2f}")
    print(model.report(table[~is_past], kept[~is_past]).head(3))
