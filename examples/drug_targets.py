"""From ChEMBL's potencies to a certified model for a new drug target, with 16 measured molecules.

Usage: python examples/drug_targets.py [--file CSV] [--picture PNG]

It needs pip install ".[chemistry]". The file is DeepChem's cut of ChEMBL 22.1 (CC BY-SA 3.0): the
molecules that were measured on five targets or more. It has the column "smiles", and a column of
pChEMBL values for each target.
"""

import argparse

import numpy as np
import pandas as pd
import pooch
from rdkit import Chem, rdBase
from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator

from skmeta import PACBUSMetaRegressor, plot

# The commit fixes the file's contents.
COMMIT = "b3e5e256fa1bbb4d625c03342febb32bf4acbf84"
URL = f"https://raw.githubusercontent.com/deepchem/deepchem/{COMMIT}/datasets/chembl_5thresh.csv.gz"
SHOTS = 16
FEWEST_MOLECULES, MOST_MOLECULES = 48, 200


def read_tasks(path, rng):
    """Return an (X, y) pair for each target, by name: Morgan fingerprints and potencies."""
    table = pd.read_csv(path)
    with rdBase.BlockLogs():
        molecules = table["smiles"].map(Chem.MolFromSmiles).dropna()
    fingerprint = GetMorganGenerator(radius=2, fpSize=1024).GetFingerprintAsNumPy
    X = np.stack([fingerprint(molecule) for molecule in molecules])
    tasks = {}
    for target, potencies in table.loc[molecules.index].filter(regex=r"^CHEMBL\d+$").items():
        measured = rng.permutation(np.flatnonzero(potencies > 0))[:MOST_MOLECULES]
        if len(measured) >= FEWEST_MOLECULES:
            tasks[target] = X[measured], potencies.to_numpy()[measured]
    return tasks


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--file", help="a copy of the file, or your own in its layout")
parser.add_argument("--checksum", help="the SHA-256 that the download must have")
parser.add_argument("--picture", help="where to draw the related targets; needs matplotlib")
args = parser.parse_args()

path = args.file or pooch.retrieve(URL, args.checksum, path=pooch.os_cache("skmeta"))
rng = np.random.default_rng(0)
earlier = read_tasks(path, rng)
new_target = list(earlier)[rng.integers(len(earlier))]
X, y = earlier.pop(new_target)

estimator = PACBUSMetaRegressor(support_size=SHOTS, random_state=0).fit(list(earlier.values()))
print(f"Fitted on {len(earlier)} targets. {estimator.certificate_(0.05)}\n")

model = estimator.adapt(X[:SHOTS], y[:SHOTS])
error = np.abs(model.predict(X[SHOTS:]) - y[SHOTS:]).mean()
of_mean = np.abs(y[:SHOTS].mean() - y[SHOTS:]).mean()
low, high = model.predict_interval(X[SHOTS:], alpha=0.1).T
print(f"{new_target}: mean error {error:.2f}, against {of_mean:.2f} for the mean of its {SHOTS}.")
print(f"90% intervals cover {np.mean((low <= y[SHOTS:]) & (y[SHOTS:] <= high)):.0%} of the rest.\n")

names = np.array(list(earlier))
related = model.related_tasks().head(5)
print(related.assign(task=names[related["task"]]).to_string(index=False))
if args.picture:
    plot.plot_related_tasks(model, names=names).figure_.savefig(args.picture, dpi=100)
