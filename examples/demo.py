"""Next month's sales of known shops; returns of new customers; new tasks of handwritten digits."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from skmeta import GroupedClassifier, GroupedRegressor, PACBUSMetaClassifier, sample_tasks
from skmeta.datasets import make_orders, make_sales

sales, units = make_sales(random_state=0)
is_past = (sales["month"] < sales["month"].max()).to_numpy()
print("1. How many units will each of 40 simulated shops sell next month?\n", flush=True)
model = GroupedRegressor("shop", order="month", random_state=0).fit(sales[is_past], units[is_past])
coming = sales[~is_past]
low, high = model.predict_interval(coming, alpha=0.1).T.round()
forecast = coming.assign(forecast=model.predict(coming).round(), low=low, high=high)
print(forecast.assign(sold=units[~is_past]).head(3).to_string(index=False))
error, naive = model.backtest()[["loss", "naive_loss"]].mean()
print(f"\nMean error in the backtest: {error:.1f} units, against {naive:.1f} for a moving mean.")
print(model.certificate_(0.1, about="next_period"))

print("\n2. Will a new customer return an order?\n", flush=True)
orders, returned = make_orders(600, random_state=0)
model = GroupedClassifier("customer", order="date", random_state=0).fit(orders, returned)
print(model.certificate_(0.05))
new, outcomes = make_orders(300, random_state=1)
is_later = (new.groupby("customer").cumcount() >= 10).to_numpy()
model.update(new, outcomes)  # Each row is still predicted from earlier labels alone.
error = 1 - model.score(new[is_later], outcomes[is_later])
print(f"Error on 300 new customers, after their first 10 orders: {error:.1%}")

print("\n3. Which of five handwritten digits is this, given one example of each?\n", flush=True)
X, y = load_digits(return_X_y=True)
X, X_new, y, y_new = train_test_split(X, y, test_size=0.25, stratify=y, random_state=0)
estimator = PACBUSMetaClassifier(random_state=0)
estimator.fit(sample_tasks(X, y, 2000, novel="rows", random_state=0))
print(estimator.certificate_(0.05))
new_tasks = sample_tasks(X_new, y_new, 500, novel="rows", holdout=0, random_state=1)
print(f"Error on 500 new tasks: {1 - estimator.score(new_tasks):.1%}")
