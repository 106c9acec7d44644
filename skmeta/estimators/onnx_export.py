"""Exporting an adapted classifier to ONNX, after checking the graph against the original."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from .._files import write_whole
from ..fitting.building import probe_rows
from ..networks.runtime import torch_settings
from .adapted import AdaptedModel
from .few_shot import FewShotClassifier, adapted_of

_MOST_CHECKED_ROWS = 16
_TOLERANCE = 1e-3


def export_onnx(
    classifier: FewShotClassifier,
    path: str | os.PathLike[str],
    *,
    alpha: float = 0.1,
    known_alpha: float = 0.05,
    by_class: bool = False,
) -> None:
    """Write an adapted classifier as one ONNX file, which runs without torch or skmeta.

    The input ``X`` holds any number of dense rows, laid out as those of ``fit`` were. The outputs
    are ``label``, ``probabilities`` and ``score``, as from ``predict``, ``predict_proba`` and
    ``score_samples``. A calibrated model also has ``set`` and ``is_known``. The file's metadata
    holds the ``classes`` as JSON, any ``columns``, and a calibrated model's ``certificate``.

    The graph is run on some rows before it is written, and is refused if its answers
    differ. It needs the extra ``onnx``.

    Parameters
    ----------
    classifier : FewShotClassifier
        As ``adapt`` gives it. The steps of a pipeline cannot be exported.
    path : str or path
    alpha, by_class
        As in ``predict_set``.
    known_alpha : float in (0, 1)
        The ``alpha`` of ``is_known``.
    """
    if not isinstance(classifier, FewShotClassifier):
        raise TypeError(
            "export_onnx takes a classifier for one task, as estimator.adapt(X, y) gives; got "
            f"{type(classifier).__name__}."
        )
    adapted = adapted_of(classifier)
    if adapted.source.steps:
        raise ValueError(
            "The steps of a pipeline cannot be exported. Transform the rows yourself, here and "
            "when serving, and export pipeline[-1].adapt(transformed, y)."
        )
    if adapted.source.fitted.blueprint.frames is not None:
        raise ValueError(
            "This model reads frames with text, dates or gaps, which a graph cannot. Fit on "
            "numbers that you can also make when serving, or use skmeta.save."
        )
    try:
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401

        from .onnx_graph import RowPredictor, onnx_model
    except ImportError as error:
        raise ImportError(
            f'export_onnx needs {error.name}. In the skmeta folder, run: pip install ".[onnx]"'
        ) from error
    thresholds = None
    if adapted.adaptation.held_out is not None:
        calibration = adapted.row_thresholds(n_candidates=1)
        thresholds = (
            calibration.least_probabilities(classifier.classes_, alpha, None, by_class),
            calibration.least_familiarity(known_alpha, None),
        )
    metadata = _metadata(classifier)
    rows = _rows_to_check(adapted)
    with torch_settings():
        predictor = RowPredictor(adapted)
        X = predictor.as_input(rows)
        model = onnx_model(predictor, X[0], classifier.classes_, thresholds)
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    content = model.SerializeToString()
    _check_graph(content, X, expected=classifier.predict_proba(rows))
    write_whole(Path(os.path.realpath(path)), content)


def _metadata(classifier: FewShotClassifier) -> dict[str, str]:
    adapted = adapted_of(classifier)
    metadata = {"classes": json.dumps(classifier.classes_.tolist())}
    columns = adapted.source.fitted.blueprint.row_format.columns
    if columns:
        metadata["columns"] = json.dumps(columns)
    if adapted.adaptation.held_out is not None:
        metadata["certificate"] = str(classifier.certificate_())
    return metadata


def _rows_to_check(adapted: AdaptedModel) -> Any:
    """Return some labelled rows, or made-up ones for a model from a file, which holds none."""
    if adapted.labelled is None:
        blueprint = adapted.source.fitted.blueprint
        return probe_rows(blueprint).numpy() + np.array(blueprint.row_format.offsets or 0)
    rows = adapted.labelled.rows
    return rows[:: 1 + (rows.shape[0] - 1) // _MOST_CHECKED_ROWS]


def _check_graph(content: bytes, X: np.ndarray, expected: np.ndarray) -> None:
    """Run the serialised model on ``X``, and raise unless it gives the expected probabilities."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (probabilities,) = session.run(["probabilities"], {"X": X})
    gap = np.abs(probabilities - expected).max()
    if np.isnan(gap) or gap > _TOLERANCE:
        raise ValueError(
            f"The exported graph's probabilities differ from the model's by {gap:.2g}, so nothing "
            "was written. The module may branch on its rows' values, which a graph cannot follow."
        )
