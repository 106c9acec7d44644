"""Tell new classes of images apart, with a frozen pretrained network as the module.

Usage: python examples/images.py FOLDER, with one subfolder for each of at least 30 classes, and at
least 10 images in each.
"""

import sys
import tempfile
from pathlib import Path

from pretrained import ImageEncoder

from skmeta import PACBUSMetaClassifier, load, sample_tasks, save
from skmeta.datasets import load_image_folder

if len(sys.argv) != 2:
    sys.exit(__doc__)
data = load_image_folder(sys.argv[1], size=70)
tasks = sample_tasks(
    data.images, data.target, 300, n_shots=5, n_queries=5, holdout=0.8, random_state=0
)
estimator = PACBUSMetaClassifier(ImageEncoder(), max_epochs=10, random_state=0).fit(tasks)
print(estimator.certificate_(0.05))

with tempfile.TemporaryDirectory() as folder:
    save(estimator, Path(folder) / "model.safetensors")
    loaded = load(Path(folder) / "model.safetensors", module=ImageEncoder())
print(
    "The saved model has the same certificate:", loaded.certificate_() == estimator.certificate_()
)
