"""A `Monitor`'s own state, which is saved beside its model."""

from typing import Any

from ..certification.monitor import Monitor
from ..fitting.document import Document
from . import container


def monitor_document(monitor: Monitor) -> Document:
    monitor._check_same_fit()
    state = monitor.__getstate__()
    del state["model"]
    if monitor._fit is None or not container.can_hold(state):
        raise TypeError(
            "This monitor holds code: a Custom loss, or a model that is not skmeta's. Use "
            "joblib.dump."
        )
    return state


def read_monitor(stored: Document, model: Any) -> Monitor:
    monitor = Monitor(model, stored["delta"], horizon=stored["horizon"], level=stored["level_"])
    known = vars(monitor).keys() - {"model"}
    monitor.__setstate__({name: value for name, value in stored.items() if name in known})
    return monitor
