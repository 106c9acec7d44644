"""From raw sentences to a calibrated intent classifier with "none of these", as an ONNX file.

Usage: python examples/intents.py FILE.csv OUT.onnx [PICTURE.png]

The file has the columns "text" and "intent", as CLINC150 has, with at least 10 intents and 20
sentences of each. Four fifths of the intents, and at most 40, get five examples each. Some of the
others stand for strangers.
"""

import sys

import numpy as np
import pandas as pd
from pretrained import SentenceEncoder

import skmeta

if len(sys.argv) not in (3, 4):
    sys.exit(__doc__)
table = pd.read_csv(sys.argv[1]).dropna(subset=["text", "intent"]).sample(frac=1, random_state=0)
table = table.groupby("intent").head(50).sample(frac=1, random_state=0)
intents = np.random.default_rng(0).permutation(table["intent"].unique().tolist())[:50]
table = table[table["intent"].isin(intents)]
X, y = SentenceEncoder()(table["text"]), table["intent"].to_numpy(str)
is_own = np.isin(y, intents[: len(intents) * 4 // 5])
is_stranger = ~is_own

is_example = is_own & (table.groupby("intent").cumcount() < 5).to_numpy()
others = np.random.default_rng(0).permutation(np.flatnonzero(is_own & ~is_example))
held_out, new = np.split(others, [min(500, len(others) // 2)])
classifier = skmeta.FewShotClassifier().fit(X[is_example], y[is_example])
classifier.calibrate(X[held_out], y[held_out])
print(classifier.certificate_(0.05))
print(f"Error on {len(new):,} new sentences: {1 - classifier.score(X[new], y[new]):.1%}")
kept, caught = classifier.is_known(X[new]).mean(), 1 - classifier.is_known(X[is_stranger]).mean()
print(f"is_known keeps {kept:.1%} of them, and turns away {caught:.1%} of the strangers.")

skmeta.export_onnx(classifier, sys.argv[2])
print(f"Wrote {sys.argv[2]}. To serve it: python examples/serve_intents.py {sys.argv[2]} SENTENCE")

if len(sys.argv) == 4:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6.4, 3.2), layout="constrained")
    groups = {f"The {len(classifier.classes_)} intents": X[new], "Other intents": X[is_stranger]}
    bins = np.histogram_bin_edges(classifier.score_samples(X[~is_example]), 40)
    for name, rows in groups.items():
        axes.hist(classifier.score_samples(rows), bins, density=True, alpha=0.6, label=name)
    least = classifier.score_samples(X[new])[classifier.is_known(X[new])].min()
    axes.axvline(least, color="black", linestyle="--", label="Least score that is known")
    axes.set(xlabel="score_samples", ylabel="Density of sentences")
    axes.set_title(f"is_known keeps {kept:.0%} of known sentences and stops {caught:.0%} of others")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(sys.argv[3], dpi=130)
