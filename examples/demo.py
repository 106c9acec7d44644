"""From a table of orders to certified predictions; then new tasks of handwritten digits."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from skmeta import GroupedClassifier, PACBUSMetaClassifier, sample_tasks
from skmeta.datasets import make_orders

orders, returned = make_orders(600, random_state=0)
print(f"Will an order be returned? {len(orders):,} simulated orders:\n{orders.head(3)}\n")
model = GroupedClassifier("customer", order="date", random_state=0).fit(orders, returned)
print(model.certificate_(0.05))

new, outcomes = make_orders(300, random_state=1)
is_early = (new.groupby("customer").cumcount() < 10).to_numpy()
model.update(new[is_early], outcomes[is_early])
later = new[~is_early]
error = 1 - model.score(later, outcomes[~is_early])
print(f"\nError on 300 new customers, after their first 10 orders: {error:.1%}")
print(later.assign(risk=model.predict_proba(later)[:, 1].round(2)).head(3))

print("\nTell five handwritten digits apart, from one example of each.", flush=True)
X, y = load_digits(return_X_y=True)
X, X_new, y, y_new = train_test_split(X, y, test_size=0.25, stratify=y, random_state=0)
estimator = PACBUSMetaClassifier(verbose=1, random_state=0)
estimator.fit(sample_tasks(X, y, 2000, novel="rows", random_state=0))
print(estimator.certificate_(0.05))
new_tasks = sample_tasks(X_new, y_new, 500, novel="rows", holdout=0, random_state=1)
print(f"Error on 500 new tasks: {1 - estimator.score(new_tasks):.1%}")
