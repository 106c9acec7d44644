"""Pictures of certificates, searches, training and adaptation. Drawing needs matplotlib."""

from ._adaptation import plot_adaptation
from ._calibration import plot_calibration
from ._certificate import plot_certificate
from ._coverage import plot_coverage
from ._delta import plot_certificate_vs_delta
from ._display import Display
from ._ids import plot_error_vs_support, plot_worst_ids
from ._kl_traces import plot_kl_traces
from ._monitor import plot_monitor
from ._projection import plot_certificate_vs_tasks
from ._search import plot_search
from ._task_errors import plot_task_errors
from ._training import plot_training
from ._trust import plot_trust

__all__ = [
    "Display",
    "plot_adaptation",
    "plot_calibration",
    "plot_certificate",
    "plot_certificate_vs_delta",
    "plot_certificate_vs_tasks",
    "plot_coverage",
    "plot_error_vs_support",
    "plot_kl_traces",
    "plot_monitor",
    "plot_search",
    "plot_task_errors",
    "plot_training",
    "plot_trust",
    "plot_worst_ids",
]
