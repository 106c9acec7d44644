"""A `Monitor`'s own state, which is saved beside its model."""

from typing import Any

from ..certification.monitor import Monitor
from ..fitting.document import Document
from . import container


def monitor_document(monitor: Monitor) -> Document:
    monitor._check_same_fit()
    state = monitor.__getstate__()
    del state["model"], state["_record"]
    if monitor._record is None or not container.can_hold(state):
        raise TypeError(
            "This monitor holds code: a Custom loss, or a model that is not skmeta's. Use "
            "joblib.dump."
        )
    return state


def read_monitor(stored: Document, model: Any) -> Monitor:
    monitor = Monitor(model, stored["delta"], horizon=stored["horizon"], level=stored["level_"])
    own = {name: stored[name] for name in vars(monitor) if name not in ("model", "_record")}
    monitor.__setstate__(own)
    return monitor
