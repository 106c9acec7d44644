"""Exporting an adapted model to ONNX, after checking the graph against the original."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from .._files import write_whole
from ..fitting.building import probe_rows
from ..networks.runtime import torch_settings
from ..tasks.targets import Numbers
from .adapted import AdaptedModel
from .few_shot import BaseFewShot, adapted_of
from .sources import MetaTrained

_MOST_CHECKED_ROWS = 16
_TOLERANCE = 1e-3


def export_onnx(
    classifier: BaseFewShot,
    path: str | os.PathLike[str],
    *,
    alpha: float = 0.1,
    known_alpha: float = 0.05,
    by_class: bool = False,
    dtype: Any = None,
) -> None:
    """Write a model of one task as one ONNX file, which runs without torch or skmeta.

    The input ``X`` holds any number of dense rows, laid out as those of ``fit`` were. A classifier
    gives ``label``, ``probabilities`` and ``score``, as from ``predict``, ``predict_proba`` and
    ``score_samples``, and once calibrated ``set`` and ``is_known``. A regressor gives
    ``prediction`` and ``score``, and once calibrated ``interval`` and ``is_known``. The file's
    metadata holds any ``classes`` and ``columns`` as JSON, and any ``certificate``.

    A row with NaN or infinity gets NaN for each number, an empty set and False. Its label is "",
    or a negative number that is no class; among the labels True and False, it is False.

    The graph is run on some rows before it is written, and is refused if its answers
    differ. It needs the extra ``onnx``.

    Parameters
    ----------
    classifier : FewShotClassifier or FewShotRegressor
        As ``adapt`` gives it. The steps of a pipeline cannot be exported.
    path : str or path
    alpha, by_class
        As in ``predict_set`` or ``predict_interval``.
    known_alpha : float in (0, 1)
        The ``alpha`` of ``is_known``.
    dtype : numpy dtype, optional
        The one type that ``X`` takes. By default that is float64 if the labelled rows were, int64
        for a module that reads tokens, and else float32.
    """
    if not isinstance(classifier, BaseFewShot):
        raise TypeError(
            "export_onnx takes a model of one task, as estimator.adapt(X, y) or "
            f"FewShotClassifier().fit(X, y) gives; got {type(classifier).__name__}."
        )
    adapted = adapted_of(classifier)
    if isinstance(adapted.source, MetaTrained) and adapted.source.steps:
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
    classes = adapted.adaptation.classes
    thresholds = None
    if adapted.adaptation.held_out is not None:
        calibration = adapted.row_thresholds(n_candidates=1)
        thresholds = (
            calibration.half_width(alpha, None)
            if classes is None
            else calibration.least_probabilities(classes, alpha, None, by_class),
            calibration.least_familiarity(known_alpha, None),
        )
    rows = _rows_to_check(adapted)
    with torch_settings():
        predictor = RowPredictor(adapted, _input_type(adapted, dtype))
        X = predictor.as_input(rows)
        model = onnx_model(predictor, X[0], classes, thresholds)
    for key, value in _metadata(adapted).items():
        model.metadata_props.add(key=key, value=value)
    content = model.SerializeToString()
    _check_graph(content, X, adapted)
    write_whole(Path(os.path.realpath(path)), content)


def _input_type(adapted: AdaptedModel, given: Any) -> np.dtype:
    if given is not None:
        if np.dtype(given).kind not in "fiu":
            raise ValueError(f"dtype must be a type of numbers, such as 'float32'; got {given!r}.")
        return np.dtype(given)
    blueprint = adapted.source.fitted.blueprint
    if blueprint.input_form.integers:
        return np.dtype(np.int64)
    is_double = adapted.adaptation.is_double or blueprint.row_format.offsets is not None
    return np.dtype(np.float64 if is_double else blueprint.row_format.dtype)


def _metadata(adapted: AdaptedModel) -> dict[str, str]:
    metadata = {}
    if (classes := adapted.adaptation.classes) is not None:
        metadata["classes"] = json.dumps(classes.tolist())
    if columns := adapted.source.fitted.blueprint.row_format.columns:
        metadata["columns"] = json.dumps(columns)
    if adapted.adaptation.held_out is not None:
        metadata["certificate"] = str(adapted.evidence(1)[0].certificate(0.05, 1))
    return metadata


def _rows_to_check(adapted: AdaptedModel) -> Any:
    """Return some labelled rows, or made-up ones for a model from a file, which holds none."""
    if adapted.labelled is None:
        blueprint = adapted.source.fitted.blueprint
        return probe_rows(blueprint).numpy() + np.array(blueprint.row_format.offsets or 0)
    rows = adapted.labelled.rows
    return rows[:: 1 + (rows.shape[0] - 1) // _MOST_CHECKED_ROWS]


def _check_graph(content: bytes, X: np.ndarray, adapted: AdaptedModel) -> None:
    """Run the serialised model on ``X``, and raise unless it predicts as the original does."""
    import onnxruntime

    target = adapted.source.fitted.blueprint.target
    name, unit = (
        ("prediction", target.scale) if isinstance(target, Numbers) else ("probabilities", 1)
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    (values,) = session.run([name], {"X": X})
    gap = np.abs(values - adapted.predict(adapted.source.read_rows(X)).values).max()
    if np.isnan(gap) or gap > _TOLERANCE * unit:
        raise ValueError(
            f"The exported graph's predictions differ from the model's by {gap:.2g}, so nothing "
            "was written. The module may branch on its rows' values, which a graph cannot follow."
        )
