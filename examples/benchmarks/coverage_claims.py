"""How often the formulas for other losses, sets, abstention and streams fail, where truth is known.

Broken variants, whose names start with "broken", show that the study can catch a wrong claim.
"""

from functools import partial

import numpy as np
from common import options, remembered
from scipy import optimize, stats

from skmeta import bounds
from skmeta.bounds.betting import Betting, alarm_wealth, first_alarm
from skmeta.bounds.dirichlet import Dirichlet
from skmeta.bounds.kl import kl_shift_bound
from skmeta.bounds.thresholds import certified_level_count, marginal_threshold, pac_threshold
from skmeta.losses import classes as losses
from skmeta.tasks.predictions import Predicted, outcomes_of

DELTA = 0.05
ALPHA = 0.1
LABELS = np.array([0, 1])
# Half of the tasks are small and hard, and half are large and easy.
SIZES = np.array([4, 24])
POSITIVE = np.array([0.3, 0.1])
MISSED = np.array([0.5, 0.1])
FALSE_ALARM = np.array([0.3, 0.05])
HAS_POSITIVE = 1 - (1 - POSITIVE) ** SIZES
FALSE_POSITIVE = (1 - POSITIVE) * FALSE_ALARM
TRUTHS = {
    losses.OneMinusRecall(1): np.average(MISSED, weights=HAS_POSITIVE),
    losses.OneMinusPrecision(1): FALSE_POSITIVE.sum()
    / (FALSE_POSITIVE + POSITIVE * (1 - MISSED)).sum(),
    losses.OneMinusAUC(): np.average(
        (MISSED + FALSE_ALARM) / 2, weights=HAS_POSITIVE - POSITIVE**SIZES
    ),
}
RECALL, PRECISION, AUC = TRUTHS


def rows_of(rng, n):
    """Each task's size, and each row's task and kind."""
    kinds = rng.integers(2, size=n)
    tasks = np.repeat(np.arange(n), SIZES[kinds])
    return SIZES[kinds], tasks, kinds[tasks]


def outcomes(rng, n):
    sizes, _, kinds = rows_of(rng, n)
    truth = rng.random(len(kinds)) < POSITIVE[kinds]
    answers = truth ^ (rng.random(len(kinds)) < np.where(truth, MISSED[kinds], FALSE_ALARM[kinds]))
    probabilities = np.column_stack([~answers, answers]).astype(float)
    return outcomes_of(Predicted(sizes, probabilities, 1 * truth, labels=[LABELS] * n))


def ratio_fails(loss, rng, n, n_kept=None):
    rows = outcomes(rng, n)
    if n_kept:
        rows = rows.thinned(np.full(n, n_kept), rng.integers(2**63, size=n, dtype=np.uint64))
    return Dirichlet().proves(loss(rows), TRUTHS[loss], DELTA, loss.totals(rows))


def pooled_recall_fails(rng, n):
    rows = outcomes(rng, n)
    missed = rows.answers[rows.truth == 1] == 0
    return len(missed) and bounds.binomial_bound(missed.sum(), len(missed), DELTA) < TRUTHS[RECALL]


def uncapped_fails(rng, n):
    """One task in 10,000 is off by a million. The range is taken from the errors that were seen."""
    errors = np.where(rng.random(n) < 1e-4, 1e6, rng.random(n))
    return errors.max() * bounds.betting_bound(errors / errors.max(), DELTA) < 100.5


def paired(rng, n):
    """The model errs on 30% of the tasks and the baseline on 40%, independently."""
    return 1.0 * (rng.random(n) < 0.3), 1.0 * (rng.random(n) < 0.4)


def comparison_fails(rng, n):
    own, other = paired(rng, n)
    return Dirichlet().proves((1 + own - other) / 2, 0.45, DELTA)


def subtraction_fails(rng, n):
    own, other = (bounds.binomial_bound(int(errors.sum()), n, DELTA) for errors in paired(rng, n))
    return own - other < -0.1


def scores_of(rng, n):
    """In steps of 1/64, up to 1 in small tasks and 1/2 in large ones."""
    _, tasks, kinds = rows_of(rng, n)
    return np.ceil(64 * rng.random(len(kinds)) / (1 + kinds)) / 64, tasks


def missed_at(threshold):
    return np.maximum(0, 1 - threshold * np.array([1, 2])).mean()


def pooled_threshold(scores, tasks):
    return marginal_threshold(scores, np.arange(len(scores)), ALPHA)


def pac_sets_fail(rng, n):
    return missed_at(pac_threshold(*scores_of(rng, n), ALPHA, DELTA, Dirichlet())) > ALPHA


def luckiest_scores(rng, n):
    """The best of 200 equally good models, with one uniform score for each group."""
    scores = rng.random((200, n))
    return scores[(scores > 1 - ALPHA).sum(1).argmin()], np.arange(n)


def trained_sets_miss(rng, n):
    """As `predict_set` does without delta, after a posterior trained on the groups."""
    rule = 0.98 * ALPHA, 0.02 * ALPHA, Betting(np.log(200))
    return max(0, 1 - pac_threshold(*luckiest_scores(rng, n), *rule))


def abstention_fails(rng, n, is_tested=True):
    """The error among answers is just above 10% at each level."""
    answered = np.sort(rng.integers(3, 7, size=(6, n)), axis=0)
    wrong = rng.binomial(np.diff(answered, axis=0, prepend=0), 0.1001).cumsum(axis=0)
    if not is_tested:
        return (wrong.sum(1) <= 0.1 * answered.sum(1)).any()
    return certified_level_count(wrong / 6, answered / 6, 0.1, DELTA, Dirichlet()) > 0


def stream_fails(rng, n, late_risk, takes_minimum=False):
    """At any of the looks. The risk is 0.2 for the first half."""
    risks = np.where(np.arange(n) < n // 2, 0.2, late_risk)
    errors = rng.random(n) < risks
    average = risks.cumsum() / np.arange(1, n + 1)
    if takes_minimum:
        return Betting().proves(errors[: n // 2], average[-1], DELTA)
    bets = np.array(Betting().bets)
    gains = np.log(bets - errors[:, None]).cumsum(0)
    gains -= np.arange(1, n + 1)[:, None] * np.log(bets - average[:, None])
    return (Betting().log_wealth(gains) >= -np.log(DELTA)).any()


def looks_fail(rng, n):
    """On coins, the Dirichlet bound is the binomial one."""
    counts = (rng.random(n) < 0.2).cumsum()
    return (stats.binom.cdf(counts, np.arange(1, n + 1), 0.2) <= DELTA).any()


def false_alarm(rng, n):
    return first_alarm(alarm_wealth(rng.random(n) < 0.13, 0.13), n, DELTA) is not None


def shift_fails(rng, n, shifted):
    """Lost tasks go from 70% to 99%."""
    bound = bounds.binomial_bound(rng.binomial(n, 0.7), n, DELTA)
    return shifted(bound, bounds.binary_kl(0.99, 0.7)) < 0.99


def reverse_shift(bound, kl):
    """Right for KL(old || new), and so not here."""
    if bound > 0.99:
        return bound
    return optimize.brentq(lambda risk: bounds.binary_kl(bound, risk) - kl, bound, 1 - 1e-15)


# For each name, what the mean may be, and a function from a generator and a size to one outcome.
STUDIES = {
    "recall": (DELTA, partial(ratio_fails, RECALL)),
    "recall, 2 rows kept of a task": (DELTA, partial(ratio_fails, RECALL, n_kept=2)),
    "precision": (DELTA, partial(ratio_fails, PRECISION)),
    "AUC": (DELTA, partial(ratio_fails, AUC)),
    "compare": (DELTA, comparison_fails),
    "sets, with delta": (DELTA, pac_sets_fail),
    "abstention": (DELTA, abstention_fails),
    "monitor, any look": (DELTA, partial(stream_fails, late_risk=0.2)),
    "monitor, any look, drift": (DELTA, partial(stream_fails, late_risk=0.6)),
    "false alarm": (DELTA, false_alarm),
    "under a shift": (DELTA, partial(shift_fails, shifted=kl_shift_bound)),
    "sets, rows missed": (
        ALPHA,
        lambda rng, n: missed_at(marginal_threshold(*scores_of(rng, n), ALPHA)),
    ),
    "sets, rows missed, trained on the groups": (ALPHA, trained_sets_miss),
    "broken: recall over pooled rows": (DELTA, pooled_recall_fails),
    "broken: undefined recall counts as perfect": (
        DELTA,
        lambda rng, n: bounds.betting_bound(RECALL(outcomes(rng, n)), DELTA) < TRUTHS[RECALL],
    ),
    "broken: errors without a cap": (DELTA, uncapped_fails),
    "broken: two certificates subtracted": (DELTA, subtraction_fails),
    "broken: abstention by the measured error": (DELTA, partial(abstention_fails, is_tested=False)),
    "broken: Dirichlet at every look": (DELTA, looks_fail),
    "broken: running minimum under drift": (
        DELTA,
        partial(stream_fails, late_risk=0.6, takes_minimum=True),
    ),
    "broken: shift by the reverse KL": (DELTA, partial(shift_fails, shifted=reverse_shift)),
    "broken: sets from pooled rows": (
        ALPHA,
        lambda rng, n: missed_at(pooled_threshold(*scores_of(rng, n))),
    ),
    "broken: sets, trained on the groups, unpaid": (
        ALPHA,
        lambda rng, n: max(0, 1 - marginal_threshold(*luckiest_scores(rng, n), ALPHA)),
    ),
}


def judged(results, allowed):
    """The mean of outcomes in [0, 1], marked if it is significantly above what is allowed."""
    results = np.array(results, float)
    excess = results.mean() - allowed
    is_coin = np.isin(results, (0, 1)).all()
    spread = np.sqrt(allowed * (1 - allowed)) if is_coin else results.std()
    caught = bool(excess > 3.1 * spread / np.sqrt(len(results)))
    return {"caught": caught, "text": f"{results.mean():.1%}{' !' if caught else ''}"}


def study(name, n, trials):
    allowed, trial = STUDIES[name]
    rng = np.random.default_rng([n, len(name)])
    return judged([trial(rng, n) for _ in range(trials)], allowed)


def delays(trials, late_risk):
    """Median tasks to the alarm at 0.13, after 300 at 0.1: ours, and that of a plain product."""
    rng = np.random.default_rng(0)
    risks = np.repeat([0.1, late_risk], [300, 700])
    found = []
    for _ in range(trials):
        errors = rng.binomial(75, rng.beta(20 * risks, 20 * (1 - risks))) / 75
        rates = np.array([0.05, 0.1, 0.2, 0.4, 0.8])
        product = np.exp(np.log1p(rates * (errors[:, None] / 0.13 - 1)).cumsum(0).clip(max=700))
        alarms = (
            first_alarm(alarm_wealth(errors, 0.13), 1000, DELTA),
            first_alarm(product, 1, DELTA),
        )
        found.append([(alarm or np.inf) - 300 for alarm in alarms])
    return np.median(found, axis=0).tolist()


if __name__ == "__main__":
    args = options(__doc__)
    sizes, trials = ((50,), 60) if args.quick else ((10, 50, 200, 1000), 1000)
    print("| Failures |", " | ".join(f"n = {n}" for n in sizes), "|")
    for name in STUDIES:
        cells = [
            remembered(args, f"claim {name} {n}", partial(study, name, n, trials)) for n in sizes
        ]
        print(f"| {name} |", " | ".join(cell["text"] for cell in cells), "|", flush=True)
    for risk in (0.15, 0.2, 0.3):
        ours, plain = delays(trials, risk)
        print(f"Error from 0.1 to {risk}: alarm after {ours:g} tasks; a plain product, {plain:g}")
