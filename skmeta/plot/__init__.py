"""Pictures of certificates, searches, training and adaptation. Drawing needs matplotlib."""

from .adaptation import plot_adaptation
from .calibration import plot_calibration
from .certificate import plot_certificate
from .coverage import plot_coverage
from .delta import plot_certificate_vs_delta
from .display import Display
from .ids import plot_error_vs_support, plot_worst_ids
from .kl_traces import plot_kl_traces
from .monitor import plot_monitor
from .periods import plot_backtest, plot_id
from .projection import plot_certificate_vs_tasks
from .search import plot_search
from .task_errors import plot_task_errors
from .training import plot_training
from .trust import plot_trust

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
    "plot_search",
    "plot_task_errors",
    "plot_training",
    "plot_trust",
    "plot_worst_ids",
]
