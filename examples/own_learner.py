"""A base learner of your own, meta-trained and certified."""

import torch

from skmeta import PACBUSMetaClassifier
from skmeta.datasets import make_circle_tasks
from skmeta.learners import HeadLearner


class KernelVote(HeadLearner):
    """Each labelled row votes for its class, and nearer rows count more."""

    def initial_parameters(self, n_features, n_outputs):
        return {"log_sharpness": torch.zeros(1, 1)}

    def adapt(self, parameters, features, targets, mask):
        return {"features": features, "targets": targets}  # Padding has no target, so no vote.

    def predict(self, parameters, state, features):
        distances = (features[:, :, None] - state["features"][:, None]).square().mean(3)
        votes = (-parameters["log_sharpness"].exp() * distances).exp() @ state["targets"]
        return (votes + 1e-6).log()


model = PACBUSMetaClassifier(base_learner=KernelVote(), max_epochs=10, random_state=0)
model.fit(make_circle_tasks(400, random_state=0))
print(f"Accuracy on new tasks: {model.score(make_circle_tasks(100, random_state=1)):.3f}")
print(model.certificate_(0.05))
