"""Fresh fits whose numbers the rebuilt pipeline must reproduce. Run on 7f3aa3d to write them."""

import json
from pathlib import Path

import release_cases as cases
from toys import quick

from skmeta import MetaAdaptClassifier

PATH = Path(__file__).with_suffix(".json")
FITS = cases.MODELS | {
    "gibbs": (lambda: quick(predictor="gibbs", stability_weight=0.1).fit(cases.BLOBS), cases.BLOBS),
    "data_free": (lambda: quick(prior_size=0, label_space="shared").fit(cases.PAIRS), cases.PAIRS),
    "auto_epochs": (lambda: quick(max_epochs="auto").fit(cases.episodes()), cases.episodes()),
    "hyper_posterior": (
        lambda: quick(MetaAdaptClassifier, prior_std=0.01, task_bound="pac-bayes").fit(cases.BLOBS),
        cases.NEW_BLOBS,
    ),
}

if __name__ == "__main__":
    found = {name: cases.answers(make(), X) for name, (make, X) in FITS.items()}
    PATH.write_text(json.dumps(found))
