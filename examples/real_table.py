"""A picture from real survey answers: python examples/real_table.py docs/images

It reads tables/verbagg.csv.gz from the folder in SKMETA_DATA (De Boeck and Wilson 2004).
"""

import argparse
import os
from pathlib import Path

import pandas as pd

from skmeta import GroupedClassifier, plot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="where the PNG file goes")
folder = parser.parse_args().folder

answers = pd.read_csv(Path(os.environ["SKMETA_DATA"]) / "tables" / "verbagg.csv.gz")
is_new = answers["fold"] == 0
y = answers["y"]
X = answers.drop(columns=["y", "fold", "rank"]).rename(columns={"group": "person"})

model = GroupedClassifier("person", random_state=0).fit(X[~is_new], y[~is_new])
display = plot.plot_error_vs_support(model, X[is_new], y[is_new])
display.figure_.savefig(folder / "survey.png", dpi=100, bbox_inches="tight")
