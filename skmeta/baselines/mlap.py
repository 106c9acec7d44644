"""MLAP, meta-learning by adjusting priors, with the bound that its authors published."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..bounds import mlap_bound
from ..estimators.params import fixed
from ..evidence.evidence import Refusal
from ..fitting.objectives import loss_and_error
from ..fitting.plan import Plan
from ..fitting.scheme import Measured, Scheme, Trained
from ..learners.predictor import Predictor
from ..networks.batch import Stage
from ..tasks.packed import PackedTasks
from .simple import VariationalClassifier, published_terms


@dataclass(eq=False, repr=False, kw_only=True)
class MLAPClassifier(VariationalClassifier):
    """Learn a prior by descending a bound on support rows alone (Amit and Meir 2018).

    A task's posterior is fitted afresh from the prior whenever the task comes up, as it will be at
    prediction. The parameters are those of `VariationalClassifier`; the whole network adapts.
    """

    adapt_params: str | list[str] = "all"
    head_init: str = fixed("learned")
    norm_weight: float = fixed(0.0)
    meta_loss: str = fixed("support")

    def published_bound(self, delta: float = 0.05, *, empirical: float | None = None) -> float:
        """Return the authors' bound on the error, to compare with `certificate_`. It may exceed 1.

        It takes sampled values where the theorem needs means, so it is not a certificate. For
        another loss in [0, 1], pass its mean on the certified tasks' supports as ``empirical``.
        """
        return mlap_bound(**published_terms(self, empirical), delta=delta)

    def _plan(self) -> Plan:
        return replace(super()._plan(), scheme=_MLAPScheme())


class _MLAPScheme(Scheme):
    """This scheme measures the terms of MLAP's published bound, besides the usual evidence."""

    def measure(self, trained: Trained) -> Measured:
        measured = super().measure(trained)
        evidence = measured.evidence
        if isinstance(evidence, Refusal):
            return measured
        data = trained.data
        by_task = np.hstack(trained.runner.on_tasks(data.bound).run(_support_errors_and_kls))
        errors, kls = evidence.group_means(by_task)
        terms = {
            "empirical": float(errors.mean()),
            "hyper_kl": trained.runner.predictor.model.gaussian.exact_kl(),
            "task_kls": kls,
            "m": int(data.summary.n_support[data.bound].min()),
        }
        return replace(measured, published_terms=terms)


def _support_errors_and_kls(
    predictor: Predictor, packed: PackedTasks, stage: Stage, seeds: Any
) -> np.ndarray:
    """Return each posterior's error on its support and its KL to the prior, as (2, tasks)."""
    results = np.zeros((2, len(packed)))
    likelihood = predictor.model.network.likelihood
    with predictor.answering(packed.rows, len(packed.index)):
        for adapted_batch in predictor.adapted_batches(packed, stage, seeds):
            outputs = predictor.support_outputs(adapted_batch)
            outputs = replace(outputs, values=outputs.values.cpu().double())
            _, errors = loss_and_error(likelihood, outputs, adapted_batch.batch.support)
            kls = adapted_batch.adapted.report["kl_to_learned"][:, -1].clamp_min(0).cpu()
            results[:, adapted_batch.batch.tasks] = errors, kls
    return results
