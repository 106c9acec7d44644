"""Recognise five new intents from one sentence each, with a sentence encoder from Hugging Face.

Usage: python examples/intents.py FILE.csv, with columns "text" and "intent" (as for CLINC150).
"""

import sys

import pandas as pd
from pretrained import SentenceEncoder

from skmeta import PACBUSMetaClassifier, sample_tasks

if len(sys.argv) != 2:
    sys.exit(__doc__)
table = pd.read_csv(sys.argv[1]).dropna(subset=["text", "intent"]).groupby("intent").head(20)
encode = SentenceEncoder()  # It is frozen, so each sentence is encoded once, up front.
tasks = sample_tasks(encode(table["text"]), table["intent"], 600, holdout=0.7, random_state=0)
estimator = PACBUSMetaClassifier(max_epochs=5, random_state=0).fit(tasks)
print(estimator.certificate_(0.05))

examples = {
    "water": "the ferns look thirsty",
    "paint": "this wall needs a new colour",
    "vet": "my dog is limping",
    "bake": "how long does sourdough need to rise",
    "plumber": "the kitchen tap keeps dripping",
}
classifier = estimator.adapt(encode(examples.values()), list(examples))
questions = ["our cat will not eat", "there is a leak under the sink"]
for question, intent in zip(questions, classifier.predict(encode(questions)), strict=True):
    print(f"{question} -> {intent}")
