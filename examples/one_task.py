"""Give one customer a model, and a certificate that is about their own task."""

from skmeta import MetaAdaptClassifier
from skmeta.datasets import make_circle_tasks

*earlier, customer = make_circle_tasks(201, n_support=200, n_queries=500, random_state=0)
estimator = MetaAdaptClassifier(max_epochs=20, random_state=0).fit(earlier)
print(estimator.certificate_(0.05))

classifier = estimator.adapt(customer.X_support, customer.y_support)
print(classifier.certificate_(0.05))
error = 1 - classifier.score(customer.X_query, customer.y_query)
print(f"Error on 500 new rows of this task: {error:.1%}")

loss, kl = classifier.adaptation_["loss"], classifier.adaptation_["kl_to_learned"]
print(f"Adapting took the loss from {loss[0]:.2f} to {loss[-1]:.2f}, for {kl[-1]:.1f} nats.")
