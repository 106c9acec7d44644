"""A small table, and a loop that runs a model on it day by day."""

import numpy as np
from toy_tables import walks

X, Y, DAYS = walks(30, 44, step=1.0, noise=0.1)
IS_SLOW = np.arange(len(X)) < 12 * 44  # These ids report two days late.


def latest(model, n_days):
    return model.backtest().query("horizon == 1")[-n_days:]


def is_covered(intervals, truth):
    return (intervals[:, 0] <= truth) & (truth <= intervals[:, 1])


def run(model, arrivals, days, refits=False):
    """Predict each day, and then give the labels that come on it. Return what was said."""
    errors, covered = [], []
    for day in days:
        today, come = day == DAYS, (arrivals == day) & (DAYS >= 30)
        errors.append(np.abs(model.predict(X[today]) - Y[today]).mean())
        covered.append(is_covered(model.predict_interval(X[today]), Y[today]).mean())
        model.update(X[come], Y[come])
        if refits:
            known = (arrivals <= day) | (DAYS < 30)
            model.refit(X[known], Y[known])
    return np.array(errors), np.array(covered)
