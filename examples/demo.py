"""Customers as a list of tasks, with a search and a pipeline; next month's sales; new digits."""

from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer

from skmeta import (
    GroupedRegressor,
    PACBUSMetaClassifier,
    TaskKFold,
    get_certificate,
    make_task_pipeline,
    sample_tasks,
)
from skmeta.datasets import make_orders, make_sales
from skmeta.metrics import prefer_certified


def customers(count, random_state):
    """One (frame, labels) pair for each simulated customer. Frames have text, dates and gaps."""
    orders, returned = make_orders(count, random_state=random_state)
    by_customer = orders.groupby(orders.pop("customer"))
    return [(rows, returned[rows.index]) for _, rows in by_customer]


print("1. Will a new customer return an order, given 10 of their orders?\n", flush=True)
tasks, new_tasks = customers(300, 0), customers(200, 1)
estimator = PACBUSMetaClassifier(support_size=10, random_state=0)
print(estimator.fit(tasks).certificate_(0.05))
print(f"Error on 200 new customers: {1 - estimator.score(new_tasks):.1%}\n", flush=True)

weights = {"kl_weight": [1.0, 0.1]}
search = GridSearchCV(estimator, weights, cv=TaskKFold(2), refit=prefer_certified).fit(tasks)
print(f"A search chooses {search.best_params_}. {get_certificate(search)}\n", flush=True)

columns = make_column_transformer(
    (OneHotEncoder(), ["category", "is_gift"]), (QuantileTransformer(n_quantiles=50), ["price"])
)
pipeline = make_task_pipeline(columns, estimator).fit(tasks)
print(f"Through a pipeline, on three of the columns: {get_certificate(pipeline)}")

sales, units = make_sales(random_state=0)
is_past = (sales["month"] < sales["month"].max()).to_numpy()
print("\n2. How many units will each of 40 simulated shops sell next month?\n", flush=True)
model = GroupedRegressor("shop", order="month", random_state=0).fit(sales[is_past], units[is_past])
coming = sales[~is_past]
low, high = model.predict_interval(coming, alpha=0.1).T.round()
forecast = coming.assign(forecast=model.predict(coming).round(), low=low, high=high)
print(forecast.assign(sold=units[~is_past]).head(3).to_string(index=False))
error, naive = model.backtest()[["loss", "naive_loss"]].mean()
print(f"\nMean error in the backtest: {error:.1f} units, against {naive:.1f} for {model.naive_}.")
print(model.certificate_(0.1, about="next_period"))

print("\n3. Which of five handwritten digits is this, given one example of each?\n", flush=True)
X, y = load_digits(return_X_y=True)
X, X_new, y, y_new = train_test_split(X, y, test_size=0.25, stratify=y, random_state=0)
estimator = PACBUSMetaClassifier(random_state=0)
estimator.fit(sample_tasks(X, y, 2000, novel="rows", random_state=0))
print(estimator.certificate_(0.05))
new_tasks = sample_tasks(X_new, y_new, 500, novel="rows", holdout=0, random_state=1)
print(f"Error on 500 new tasks: {1 - estimator.score(new_tasks):.1%}")
