"""From ChEMBL's potencies to a certified model for a new drug target, with 16 measured molecules.

Usage: python examples/drug_targets.py [--file CSV] [--checksum SHA256] [--picture PNG]

It needs pip install ".[chemistry]". The file is DeepChem's cut of ChEMBL 22.1 (CC BY-SA 3.0): the
molecules that were measured on five targets or more. It has the column "smiles", and a column of
pChEMBL values for each target, which is 0 or empty where nothing was measured.
"""

import argparse
import csv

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


def read_potencies(path):
    """Return the file's potencies, with a row for each SMILES and a column for each target."""
    try:
        table = pd.read_csv(path, sep=None, engine="python", skipinitialspace=True)
        table = table.rename(columns=lambda name: name.strip().upper()).dropna(subset="SMILES")
        return table.set_index("SMILES").filter(regex=r"^CHEMBL\d+$").astype(float)
    except (KeyError, ValueError, csv.Error) as error:
        raise SystemExit(
            f"Cannot read {path}: {error}. It needs a first line "
            'with "smiles" and targets such as "CHEMBL204", under which all cells are numbers.'
        ) from None


def read_tasks(path, rng):
    """Return an (X, y) pair for each target, by name: Morgan fingerprints and potencies."""
    table = read_potencies(path)
    with rdBase.BlockLogs():
        molecules = [Chem.MolFromSmiles(smiles.strip()) for smiles in table.index]
    is_readable = np.array([molecule is not None for molecule in molecules], bool)
    print(f"RDKit reads {is_readable.sum()} of {len(molecules)} molecules.")
    fingerprint = GetMorganGenerator(radius=2, fpSize=1024).GetFingerprintAsNumPy
    X = np.array([fingerprint(molecule) for molecule in molecules if molecule is not None])
    tasks = {}
    for target, potencies in table[is_readable].sort_index(axis=1).items():
        measured = rng.permutation(np.flatnonzero(potencies > 0))[:MOST_MOLECULES]
        if len(measured) >= FEWEST_MOLECULES:
            tasks[target] = X[measured], potencies.to_numpy()[measured]
    if len(tasks) < 2:
        raise SystemExit(f"{path} needs several targets with {FEWEST_MOLECULES} molecules or more.")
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
