"""The certificate of a coming period, by the rank of its loss among those on record."""

import math
from typing import Any

import numpy as np

from ..bounds import wording
from ..bounds.base import check_count, check_delta
from ..bounds.certificate import Certificate, make_certificate
from ..bounds.claim import ERROR_RATE, Bound, Claim, ClaimedLoss, NextPeriod
from ..bounds.tracking import fewest_samples, loss_window, with_reserves
from ..losses.classes import Brier
from .record import PeriodRecord

_CLAIMED_LOSSES = {
    "error": ERROR_RATE,
    "brier": Brier().claimed,
    "absolute_error": ClaimedLoss("absolute error", limits=(0.0, math.inf), form="number"),
    "squared_error": ClaimedLoss("squared error", limits=(0.0, math.inf), form="number"),
}


def next_period_certificate(
    record: PeriodRecord, delta: float, horizon: int, loss: Any, n_candidates: int, naive_name: str
) -> Certificate:
    """Bound the mean loss of the period that lies ``horizon`` ahead, by its rank on record."""
    check_delta(delta)
    check_count(1, n_candidates=n_candidates, horizon=horizon)
    if horizon > record.horizon:
        raise ValueError(f"horizon can be at most {record.horizon}, as at fit; got {horizon}.")

    recorded = record.losses(horizon, loss)
    value = recorded.bound(delta / n_candidates)
    if value == math.inf:
        raise _too_few_periods(record, len(recorded.of_model), delta, horizon, n_candidates)
    # A wider bound is as valid. Nobody expects a lower one further ahead, and the latest periods
    # look too good while they lack late rows that are the harder ones.
    others = [record.losses(shorter, loss) for shorter in range(1, horizon)]
    if record.longest_delay:
        others += [record.losses_as_they_came(each + 1, loss) for each in range(horizon)]
    bounds = [each.bound(delta / n_candidates) for each in others]
    value = max([value, *filter(math.isfinite, bounds)])

    n_needed = fewest_samples(delta / n_candidates)
    n_used = len(with_reserves(recorded.of_model, recorded.n_reserves, n_needed))
    window = min(n_used, loss_window(delta / n_candidates))
    losses, naive_losses = recorded.of_model[-window:], recorded.of_naive[-window:]
    claimed = _CLAIMED_LOSSES[record.loss_named(loss)]
    is_weighted = any(np.ptp(rows.weights) > 0 for rows in record.by_period().values())
    scope = NextPeriod(record.calendar.unit, horizon, recorded.usual_size, len(losses), is_weighted)
    claim = Claim(scope, claimed, n_candidates=int(n_candidates))

    value = min(value, claimed.limits[1])
    bound = Bound(
        value=value,
        measured=float(losses.mean()),
        complexity=value - float(losses.mean()),
        kl_value=claimed.limits[1],
        method="rank among recorded periods, tracked",
        delta=float(delta),
        n=len(losses),
        error_bound=value if claimed.is_error_rate else None,
    )
    warnings: tuple[str, ...] = ()
    if losses.mean() >= naive_losses.mean():
        warnings = (
            f"The model is no better than {naive_name}, whose {claimed.name} is "
            f"{wording.as_measured(naive_losses.mean(), claim.form)}.",
        )
    return make_certificate(claim, bound, warnings)


def _too_few_periods(
    record: PeriodRecord, n_samples: int, delta: float, horizon: int, n_candidates: int
) -> ValueError:
    unit = record.calendar.unit
    n_needed = fewest_samples(delta / n_candidates) * horizon
    allowed = math.ceil(1000 * n_candidates / (n_samples + 1)) / 1000
    among = f" among {n_candidates} candidates" if n_candidates > 1 else ""
    remedy = f"That allows delta={allowed:g}. Or fit" if allowed < 1 else "Fit"
    return ValueError(
        f"A bound on {wording.period_ahead(unit, horizon)} at delta={delta:g}{among} needs "
        f"{n_needed} recorded {unit}s, and the record has {n_samples * horizon}. {remedy} on more "
        f"{unit}s, or add them with update."
    )
