"""Pictures of certificates, searches, training and adaptation. Drawing needs matplotlib."""

from .adaptation import plot_adaptation
from .canvas import Display
from .certificates import plot_certificate, plot_certificate_vs_delta, plot_certificate_vs_tasks
from .fits import plot_search, plot_training
from .monitor import plot_monitor
from .one_task import plot_kl_traces, plot_related_tasks, plot_trust
from .predictions import plot_calibration, plot_coverage, plot_task_errors
from .tables import plot_backtest, plot_error_vs_support, plot_id, plot_worst_ids

__all__ = [
    "Display",
    "plot_adaptation",
    "plot_backtest",
    "plot_calibration",
    "plot_certificate",
    "plot_certificate_vs_delta",
    "plot_certificate_vs_tasks",
    "plot_coverage",
    "plot_error_vs_support",
    "plot_id",
    "plot_kl_traces",
    "plot_monitor",
    "plot_related_tasks",
    "plot_search",
    "plot_task_errors",
    "plot_training",
    "plot_trust",
    "plot_worst_ids",
]
