"""The tag under which each class is stored. Together with their fields, these are the format.

A class may move or be renamed freely, but a tag or a field may not. A new field needs a default
under which stored models answer as before. Any other change needs a new `FORMAT` and a migration.
"""

from typing import Any

from .. import baselines
from ..bounds import claim
from ..certification.watches import PeriodWatch, TaskWatch
from ..data.encoding import ExactValues, Levels, Number, TableEncoder
from ..data.fields import Field
from ..data.forecast_columns import Code, Phases, Workdays
from ..data.ids import Spellings
from ..data.row_format import RowFormat
from ..data.schema import Schema
from ..data.target_encoding import Words
from ..estimators.adapted import Adaptation, AdaptedModel, LabelledRows
from ..estimators.familiarity import Familiarity
from ..estimators.front_steps import FrontSteps
from ..estimators.held_out_rows import HeldOutNumbers, HeldOutRows
from ..estimators.meta_adapt import MetaAdaptClassifier, MetaAdaptRegressor
from ..estimators.multilabel import LabelHeads
from ..estimators.pacbus import PACBUSMetaClassifier, PACBUSMetaRegressor
from ..estimators.sources import MetaTrained, Untrained
from ..evidence import designs
from ..evidence.evidence import CalibratedEvidence, Doubts, Evidence, Refusal
from ..evidence.scoring import KeptOutcomes
from ..evidence.support_scale import SupportScale
from ..fitting.building import Blueprint
from ..fitting.scheme import Measured
from ..losses.base import Guess
from ..losses.classes import (
    BalancedError,
    Brier,
    Cost,
    ErrorRate,
    OneMinusAUC,
    OneMinusPrecision,
    OneMinusRecall,
)
from ..losses.numbers import AbsoluteError, SquaredError, Tolerance
from ..networks.body import InputForm
from ..networks.memory import MemoryShape
from ..tables.arrivals import Clock, LateRows
from ..tables.eras import Era
from ..tables.estimators import GroupedClassifier, GroupedRegressor
from ..tables.forecasting.classes import ClassForecaster
from ..tables.forecasting.effect_fits import LinearEffects
from ..tables.forecasting.effects import Effects
from ..tables.forecasting.history_reader import HistoryReader
from ..tables.forecasting.lines import Lines
from ..tables.forecasting.links import Logit
from ..tables.forecasting.numbers import NumberForecaster
from ..tables.forecasting.perceptron import Perceptron
from ..tables.forecasting.pooled import PooledModel
from ..tables.forecasting.series_reader import SeriesReader
from ..tables.forecasting.trees import Trees
from ..tables.forecasting.units import Units
from ..tables.history import HistoryRows
from ..tables.model import TableModel
from ..tables.naive import SimpleRule
from ..tables.periods import Calendar
from ..tables.predictors import AdaptingPredictor, ForecastingPredictor, IdModel
from ..tables.record import StartingScores, TrackerKey
from ..tables.recorded_rows import RecordedRows
from ..tables.support_certificates import (
    CertificatesBySupport,
    IdOutcomes,
    Scenario,
    SupportCertificate,
)
from ..tasks.frames import FrameEncoder
from ..tasks.predictions import Outcomes
from ..tasks.seen import SeenData
from ..tasks.step_layout import TableLayout
from ..tasks.targets import Amounts, Classes, Numbers
from ..tasks.transforming import RowStep
from . import legacy, legacy_forecasts, stand_ins
from .codec import Codec

FORMAT = 4

STORED_CLASSES: dict[str, type] = {
    # Whole models
    "task estimator": stand_ins.SavedEstimator,
    "unfitted estimator": stand_ins.UnfittedEstimator,
    "grouped estimator": stand_ins.SavedTable,
    "wrapper": stand_ins.SavedWrapper,
    "adapted estimator": stand_ins.SavedAdapted,
    "monitor": stand_ins.SavedMonitor,
    # A fit of tasks
    "fit": stand_ins.StoredFit,
    "tensor": stand_ins.StoredTensor,
    "blueprint": Blueprint,
    "row format": RowFormat,
    "input form": InputForm,
    "memory shape": MemoryShape,
    "classes": Classes,
    "numbers": Numbers,
    "amounts": Amounts,
    "seen data": SeenData,
    "measured": Measured,
    # Claims
    "claim": claim.Claim,
    "bound": claim.Bound,
    "claimed loss": claim.ClaimedLoss,
    "support sizes": claim.SupportSizes,
    "new task": claim.NewTask,
    "new row": claim.NewRow,
    "this task": claim.ThisTask,
    "task like others": claim.TaskLikeOthers,
    "calibrated row": claim.CalibratedRow,
    "new id": claim.NewId,
    "rows after labels": claim.RowsAfterLabels,
    "stream of tasks": claim.StreamOfTasks,
    "next period": claim.NextPeriod,
    "quoted": claim.Quoted,
    # Evidence
    "evidence": Evidence,
    "calibrated evidence": CalibratedEvidence,
    "refusal": Refusal,
    "doubts": Doubts,
    "guess": Guess,
    "held out": designs.HeldOut,
    "held out in quotas": designs.HeldOutQuotas,
    "one draw": designs.OneDraw,
    "draw per task": designs.DrawPerTask,
    "support scale": SupportScale,
    "kept outcomes": KeptOutcomes,
    "outcomes": Outcomes,
    # Losses
    "error": ErrorRate,
    "balanced_error": BalancedError,
    "brier": Brier,
    "1-recall": OneMinusRecall,
    "1-precision": OneMinusPrecision,
    "1-auc": OneMinusAUC,
    "cost": Cost,
    "absolute_error": AbsoluteError,
    "squared_error": SquaredError,
    "tolerance": Tolerance,
    # A model adapted to one task
    "adapted model": AdaptedModel,
    "meta-trained": MetaTrained,
    "untrained": Untrained,
    "row step": RowStep,
    "table layout": TableLayout,
    "adaptation": Adaptation,
    "front steps": FrontSteps,
    "labelled rows": LabelledRows,
    "familiarity": Familiarity,
    "label heads": LabelHeads,
    "held-out rows": HeldOutRows,
    "held-out numbers": HeldOutNumbers,
    # A frame's schema and encoding
    "schema": Schema,
    "field": Field,
    "spellings": Spellings,
    "table encoder": TableEncoder,
    "frame encoder": FrameEncoder,
    "number column": Number,
    "phase columns": Phases,
    "workdays column": Workdays,
    "code column": Code,
    "level column": Levels,
    "exact-value column": ExactValues,
    "text column": Words,
    # A table's model
    "table model": TableModel,
    "id model": IdModel,
    "adapting": AdaptingPredictor,
    "forecasting": ForecastingPredictor,
    "history": stand_ins.StoredHistory,
    "history rows": HistoryRows,
    "certificates by support": CertificatesBySupport,
    "support certificate": SupportCertificate,
    "scenario": Scenario,
    "id outcomes": IdOutcomes,
    "period record": stand_ins.StoredRecord,
    "recorded rows": RecordedRows,
    "starting scores": StartingScores,
    "tracker key": TrackerKey,
    "clock": Clock,
    "late rows": LateRows,
    "era": Era,
    "calendar": Calendar,
    # The forecaster
    "number forecaster": NumberForecaster,
    "series reader": SeriesReader,
    "units": Units,
    "effects": Effects,
    "linear effects": LinearEffects,
    "pooled model": PooledModel,
    "lines": Lines,
    "class forecaster": ClassForecaster,
    "history reader": HistoryReader,
    "time process": stand_ins.StoredProcess,
    "perceptron": Perceptron,
    "perceptron ensemble": stand_ins.StoredEnsemble,
    "trees": Trees,
    "logit link": Logit,
    "simple rule": SimpleRule,
    # A monitor
    "monitor state": stand_ins.MonitorState,
    "task watch": TaskWatch,
    "period watch": PeriodWatch,
    # Only from earlier formats
    "held out, even bets": legacy.HeldOutWithEvenBets,
    "one draw, no bets": legacy.OneDrawWithoutBets,
    "row format in ticks": legacy.RowFormatInTicks,
    "cosine to means": legacy.CosineToMeans,
    "stages": legacy.Stages,
    "grouped estimator of format 2": stand_ins.SavedTableOfFormat2,
    "measured by support": legacy.MeasuredBySupport,
    "number or time field": legacy.NumberOrTimeField,
    "folded spellings": legacy.FoldedSpellings,
    "unnamed outcomes": legacy.UnnamedOutcomes,
    "all later rows certificate": legacy.AllLaterRowsCertificate,
    "plainly sampled certificate": legacy.PlainlySampledCertificate,
    "single-model table": legacy.SingleModelTable,
    "one-scale forecaster": legacy_forecasts.OneScaleForecaster,
    "identity link": legacy_forecasts.Identity,
    "log link": legacy_forecasts.Log,
}
CODEC = Codec(STORED_CLASSES)


TASK_ESTIMATORS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        PACBUSMetaClassifier,
        PACBUSMetaRegressor,
        MetaAdaptClassifier,
        MetaAdaptRegressor,
        *(getattr(baselines, name) for name in baselines.__all__),
    )
}
GROUPED_ESTIMATORS: dict[str, Any] = {
    kind.__name__: kind for kind in (GroupedClassifier, GroupedRegressor)
}
