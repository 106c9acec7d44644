"""From raw images to a calibrated classifier of new classes, as one ONNX file that takes pixels.

Usage: python examples/images.py FOLDER OUT.onnx

The folder has a subfolder for each of at least 20 classes, with at least 20 images in each. Half of
the classes stand for earlier work, and the others are deployed with five examples each.
"""

import sys

import numpy as np
import onnxruntime
from pretrained import ImageEncoder

import skmeta
from skmeta.datasets import load_image_folder

if len(sys.argv) != 3:
    sys.exit(__doc__)
data = load_image_folder(sys.argv[1], size=70)
X, y = data.images, data.target
rng = np.random.default_rng(0)
earlier, own = np.array_split(rng.permutation(np.unique(y)), 2)

is_earlier = np.isin(y, earlier)
tasks = skmeta.sample_tasks(X[is_earlier], y[is_earlier], 100, n_shots=5, holdout=0, random_state=0)
model = skmeta.PACBUSMetaClassifier(ImageEncoder(), max_epochs=10, random_state=0).fit(tasks)

examples = np.concatenate([rng.permutation(np.flatnonzero(y == name))[:5] for name in own])
others = rng.permutation(np.setdiff1d(np.flatnonzero(~is_earlier), examples))
held_out, new = np.array_split(others, 2)
classifier = model.adapt(X[examples], y[examples]).calibrate(X[held_out], y[held_out])
print(classifier.certificate_(0.05))

skmeta.export_onnx(classifier, sys.argv[2])
session = onnxruntime.InferenceSession(sys.argv[2])
labels, is_known = session.run(["label", "is_known"], {"X": X[new].astype(np.float32)})
print(f"In onnxruntime, on {len(new)} new images: error {np.mean(labels != y[new]):.1%}, ", end="")
print(f"and {is_known.mean():.1%} are taken for known.")
