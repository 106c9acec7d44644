"""A claim about a pipeline lasts as long as its steps stay as they were, and no longer."""

import os
import pickle
import subprocess
import sys
import threading
from collections import defaultdict
from dataclasses import replace
from functools import partial
from types import ModuleType
from zlib import crc32

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import skorch
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.decomposition import NMF
from sklearn.feature_selection import SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    OneHotEncoder,
    StandardScaler,
    scale,
)
from sklearn.tree import DecisionTreeClassifier
from toy_tables import regressor, walks
from toys import blob_tasks, quick

import skmeta
from skmeta import FewShotClassifier, get_certificate
from skmeta.estimators.step_marks import changed_part, marks_of

pytestmark = pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning", "ignore:Numerical is")

RNG = np.random.default_rng(0)
Y = RNG.integers(2, size=600)
X = (RNG.normal(size=(600, 4)) + Y[:, None]).astype(np.float32)
CHANGED = "not measured behind these steps as they are now"
SHIFT = 0.0
SETTINGS = ModuleType("settings")
vars(SETTINGS).update(__file__="settings.py", offset=0.0)


def calibrated(step, rows=X):
    model = make_pipeline(step, FewShotClassifier()).fit(rows[:200], Y[:200])
    return skmeta.calibrate(model, rows[200:400], Y[200:400])


class Own(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.learn(X)
        return self

    def learn(self, X):
        pass


class NoUnderscore(Own):
    def learn(self, X):
        self.mean = pd.DataFrame(X).mean()

    def transform(self, X):
        return X - self.mean.to_numpy()


class Private(Own):
    def learn(self, X):
        self._mean = float(X.mean())

    def transform(self, X):
        return X - self._mean


class Lazy(Own):
    def fit(self, X, y=None):
        self.mean = float(X.mean())
        return self

    def transform(self, X):
        return X - (self if hasattr(self, "mean") else self.fit(X)).mean


class InPlace(Own):
    def learn(self, X):
        vars(self).setdefault("means", {}).update(enumerate(X.mean(0).tolist()))

    def transform(self, X):
        return X - np.array(list(self.means.values()))


class Slotted:
    __slots__ = ("__dict__", "mean")

    def fit(self, X, y=None):
        self.mean = X.mean(0)
        return self

    def transform(self, X):
        return X - self.mean


class Network(Own):
    def learn(self, X):
        self.net = torch.nn.Linear(4, 4)

    def transform(self, X):
        return self.net(torch.tensor(X)).detach().numpy()


class Skorch(Own):
    def learn(self, X):
        net = skorch.NeuralNetRegressor(torch.nn.Linear(4, 4), max_epochs=1, verbose=0)
        self.net = net.fit(X, X)

    def transform(self, X):
        return self.net.predict(X)


class Counting(Own):
    """Its lookups add entries."""

    def learn(self, X):
        self.counts = defaultdict(int, pd.Series(X[:, 0].round(1)).value_counts().to_dict())

    def transform(self, X):
        return np.c_[X, [self.counts[value] for value in X[:, 0].round(1).tolist()]]


class Noting(Private):
    """It keeps notes of its calls, and shares a generator with other code."""

    def learn(self, X):
        super().learn(X)
        self.n_calls, self.sizes, self.done, self.rng = 0, [], {}, RNG

    def transform(self, X):
        self.n_calls += 1
        self.sizes.append(len(X))
        self.last = self.done[X.tobytes()] = super().transform(X)
        return self.last


class Cached(Private):
    def learn(self, X):
        super().learn(X)
        self.row_cache = {}

    def transform(self, X):
        return np.array([self.row_cache.setdefault(row.tobytes(), row - self._mean) for row in X])


LEARNERS = [
    NoUnderscore,
    Private,
    Lazy,
    InPlace,
    Slotted,
    Network,
    Skorch,
    Counting,
    Noting,
    Cached,
]


@pytest.mark.parametrize("kind", LEARNERS)
def test_a_step_of_your_own_keeps_its_claim_in_use_and_loses_it_in_a_refit(kind):
    model = calibrated(kind())
    certificate = get_certificate(model)
    for each in (pickle.loads(pickle.dumps(model)), model):
        RNG.random()
        skmeta.predict_set(each, X[400:] * 3)
        skmeta.predict_set(each, X[:1])
        assert get_certificate(each) == certificate
        each[0].fit(X + 3)
        with pytest.raises(ValueError, match=CHANGED):
            get_certificate(each)


def test_a_step_is_known_again_in_another_process_and_its_refit_is_seen_there(tmp_path):
    steps = [kind() for kind in LEARNERS] + [FunctionTransformer(shifted)]
    (tmp_path / "models").write_bytes(pickle.dumps(list(map(calibrated, steps))))
    script = f"""
import pickle, pytest, skmeta, test_changed_steps as tests
*learned, function = pickle.load(open({str(tmp_path / "models")!r}, "rb"))
skmeta.get_certificate(function)
for model in learned:
    skmeta.get_certificate(model)
    model[0].fit(tests.X + 3)
    pytest.raises(ValueError, skmeta.get_certificate, model)
"""
    paths = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": paths}, check=True
    )


def test_a_cache_that_holds_the_calibration_rows_already_may_still_grow():
    model = skmeta.calibrate(calibrated(Cached()), X[200:400], Y[200:400])
    certificate = get_certificate(model)
    model.predict(X[400:])
    assert get_certificate(model) == certificate


def test_a_step_that_cannot_be_pickled_is_read_too():
    step = Private()
    step.lock = threading.Lock()
    model = calibrated(step)
    assert get_certificate(model) < 0.3
    step.fit(X + 3)
    with pytest.raises(ValueError, match="'_mean', which Private uses, has changed"):
        get_certificate(model)


def shifted(X):
    return X + SHIFT


def test_a_function_counts_with_its_code_and_all_that_it_reads(monkeypatch):
    offset, scaler = np.zeros(4), StandardScaler().fit(X[400:])
    changes = {
        (lambda X: X): lambda model: model[0].set_params(func=lambda X: -X),
        (lambda X: X.clip(-9)): lambda model: model[0].set_params(func=lambda X: X.clip(1)),
        (lambda X: X + offset): lambda _: offset.fill(3),
        (lambda X: shifted(X)): lambda _: monkeypatch.setitem(globals(), "SHIFT", 3.0),
        partial(np.add, 1): lambda model: model[0].set_params(func=partial(np.add, 3)),
        scaler.transform: lambda _: scaler.fit(X + 3),
    }
    for function, change in changes.items():
        model = calibrated(FunctionTransformer(function))
        assert get_certificate(model) < 0.3
        change(model)
        with pytest.raises(ValueError, match=CHANGED):
            get_certificate(model)


class Shifting(Own):
    factor = 1.0

    def transform(self, X):
        return self.shift(X) * self.factor

    def shift(self, X):
        return X + SETTINGS.offset


@pytest.mark.parametrize("place", ["class", "instance", "module"])
def test_a_method_counts_with_what_it_reads_of_its_class_and_of_modules(place, monkeypatch):
    model = calibrated(Shifting())
    assert get_certificate(model) < 0.3
    owner = {"class": Shifting, "instance": model[0], "module": SETTINGS}[place]
    monkeypatch.setattr(owner, "offset" if place == "module" else "factor", -1.0)
    with pytest.raises(ValueError, match=CHANGED):
        get_certificate(model)


class Settings:
    offset = 0.0


class ByStaticMethod(Own):
    @staticmethod
    def shift(X):
        return X + Settings.offset

    def transform(self, X):
        return self.shift(X)


class ByProperty(Own):
    offset = property(lambda self: Settings.offset)

    def transform(self, X):
        return X + self.offset


class ByParent(ByStaticMethod):
    def transform(self, X):
        return super().transform(X) * 2


@pytest.mark.parametrize("kind", [ByStaticMethod, ByProperty, ByParent])
def test_a_setting_counts_through_any_kind_of_method(kind, monkeypatch):
    model = calibrated(kind())
    assert get_certificate(model) < 0.3
    monkeypatch.setattr(Settings, "offset", 3.0)
    with pytest.raises(ValueError, match=CHANGED):
        get_certificate(model)


def rare(level):
    return OneHotEncoder(min_frequency=2).fit([["a"], ["b"], ["c"], ["c"], [level]])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (rare("a"), rare("b")),
        (pd.DataFrame(columns=["a"]), pd.DataFrame(columns=["b"])),
        tuple(pd.Series(["a"], dtype=pd.CategoricalDtype(list(order))) for order in ("ab", "ba")),
        (pa.array([1, 2]), pa.array([1, 3])),
        tuple({f"w{word}" for word in range(start, 9000, 2)} for start in (0, 1)),
    ],
)
def test_marks_tell_apart_what_has_nearly_the_same_cells(before, after):
    assert changed_part(marks_of(before), pickle.loads(pickle.dumps(before))) is None
    assert changed_part(marks_of(before), after) is not None


class Clipping(Own):
    def learn(self, X):
        self.n_clipped_, self.largest = 0, 9.0

    def transform(self, X):
        self.n_clipped_ += int((X > 9).sum())
        self.largest = max(self.largest, float(X.max()))
        return X.clip(max=9)


def test_a_counter_may_first_move_long_after_the_calibration():
    model = calibrated(Clipping())
    certificate = get_certificate(model)
    model.predict(X * 10)
    assert model[0].n_clipped_ > 0 and get_certificate(model) == certificate


class Online(Own):
    def learn(self, X):
        self.scaler = StandardScaler().fit(X)

    def transform(self, X):
        return self.scaler.partial_fit(X).transform(X)


def test_a_step_that_learns_as_it_transforms_has_no_claim():
    with pytest.raises(ValueError, match=CHANGED):
        get_certificate(calibrated(Online()))


def test_a_refit_of_a_tree_is_seen():
    model = calibrated(SelectFromModel(DecisionTreeClassifier(random_state=0)))
    model[0].fit(X[:200, ::-1], Y[:200])
    with pytest.raises(ValueError, match=CHANGED):
        get_certificate(model)


def test_a_step_that_is_switched_off_is_seen():
    model = calibrated(StandardScaler()).set_params(standardscaler="passthrough")
    with pytest.raises(ValueError, match="a whole step has changed"):
        get_certificate(model)


def test_a_part_that_two_places_shared_is_seen_to_be_replaced_in_one():
    step = Private().fit(X)
    step.first = step.second = Private().fit(X)
    step.first.owner = step
    marks = marks_of(step)
    step.second = Private().fit(X + 3)
    assert changed_part(marks, step) == "/.second/._mean"


def test_marks_stay_what_saved_models_hold():
    step = Private()
    vars(step).update(_mean=np.float32(0.5), words={"a": [1, 2]}, grid=np.eye(2, dtype=np.int8))
    texts = {
        "": "Private",
        "/._mean": "0.5",
        "/.words": "1 entries",
        "/.words/[0]": """2["'a'", '']""",
        "/.words/[0]/[1]": "2['1', '2']",
        "/.grid": "(2, 2)01010000",
    }
    marks = marks_of(step)
    assert {path: marks[path] for path in texts} == {p: crc32(t.encode()) for p, t in texts.items()}


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.frozensets(st.integers(), max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.integers(), inner, max_size=3),
)


@given(VALUES, VALUES)
def test_marks_tell_plain_values_apart_as_equality_does(first, second):
    marks = marks_of(first)
    assert changed_part(marks, pickle.loads(pickle.dumps(first))) is None
    assert first == second or changed_part(marks, second) is not None


# Claims that rest on the data of `fit`


def frozen_scaler():
    return FrozenEstimator(StandardScaler().fit(X[400:]))


def test_a_task_pipeline_loses_its_claims_with_a_refit_of_its_step(tmp_path):
    tasks = blob_tasks(60)
    model = skmeta.make_task_pipeline(StandardScaler(), quick()).fit(tasks)
    adapted = FewShotClassifier(model).fit(tasks[0].X_support, tasks[0].y_support)
    skmeta.save(model, tmp_path / "model")
    for each in (skmeta.load(tmp_path / "model"), model):
        assert get_certificate(each) == get_certificate(model)
        each[0].transformer_.fit(X)
        for claim in (get_certificate, partial(skmeta.predict_set, X=tasks)):
            with pytest.raises(ValueError, match=f"{CHANGED}.*Fit the pipeline again"):
                claim(each)
    with pytest.raises(ValueError, match=CHANGED):
        skmeta.save(adapted, tmp_path / "adapted")
    assert get_certificate(model.fit(tasks)) == get_certificate(skmeta.load(tmp_path / "model"))


WRAPPED = {
    "plain": lambda: quick(),
    "nested": lambda: make_pipeline(FunctionTransformer(), quick()),
    "search": lambda: GridSearchCV(quick(), {"lr": [0.01, 0.02]}, cv=2),
    "threshold": lambda: FixedThresholdClassifier(quick(), threshold=0.4),
}


@pytest.mark.parametrize("last", WRAPPED.values(), ids=WRAPPED)
def test_a_fit_on_rows_loses_its_claim_with_a_refit_of_a_frozen_step(last):
    model = make_pipeline(frozen_scaler(), last()).fit(X[:400], Y[:400])
    assert get_certificate(model) < 1
    model[0].estimator.fit(X + 3)
    with pytest.raises(ValueError, match=CHANGED):
        get_certificate(model)


def test_steps_may_be_neither_dropped_nor_added():
    step = frozen_scaler()
    whole = make_pipeline(step, Binarizer(), quick()).fit(X[:400], Y[:400])
    for changed in (whole[1:], make_pipeline(Binarizer(), whole)):
        with pytest.raises(ValueError, match="but behind 2 steps"):
            get_certificate(changed)
    joined = make_pipeline(step, quick().fit(step.transform(X[:400]), Y[:400]))
    with pytest.raises(ValueError, match="but behind no steps"):
        get_certificate(joined)
    assert get_certificate(make_pipeline("passthrough", joined[-1])) == joined[-1].certificate_()


def test_a_model_that_was_adapted_from_a_joined_pipeline_is_saved_until_a_step_changes(tmp_path):
    step = frozen_scaler()
    joined = make_pipeline(step, quick().fit(step.transform(X[400:]), Y[400:]))
    model = FewShotClassifier(joined).fit(X[:200], Y[:200]).calibrate(X[200:400], Y[200:400])
    skmeta.save(model, tmp_path / "model")
    assert skmeta.load(tmp_path / "model").certificate_() == model.certificate_()
    step.estimator.fit(X + 3)
    with pytest.raises(ValueError, match=CHANGED):
        skmeta.save(model, tmp_path / "model")


def test_a_fit_of_the_last_step_alone_is_no_claim_about_the_pipeline():
    table, y, _ = walks()
    for last, rows, targets in ((quick(), X, Y), (regressor(), table, y)):
        model = make_pipeline(FunctionTransformer(), last).fit(rows, targets)
        certificate = get_certificate(model)
        last.fit(rows, targets)
        with pytest.raises(ValueError, match="but behind no steps"):
            get_certificate(model)
        assert last.certificate_() == certificate


def test_every_certificate_behind_steps_names_what_it_assumes_of_them():
    def names_steps(certificate):
        return sum("pipeline's steps treat each" in text for text in certificate.assumptions)

    table, y, _ = walks()
    tasks = skmeta.make_task_pipeline(StandardScaler(), quick()).fit(blob_tasks(60))
    rows = make_pipeline(FunctionTransformer(), quick()).fit(X[400:], Y[400:])
    adapted = FewShotClassifier(rows).fit(X[:200], Y[:200]).calibrate(X[200:400], Y[200:400])
    in_time = make_pipeline(FunctionTransformer(), regressor(order="day")).fit(table, y)
    for_one = skmeta.make_task_pipeline(StandardScaler(), quick(skmeta.MetaAdaptClassifier))
    for_one.fit([(X[start : start + 20], Y[start : start + 20]) for start in range(0, 400, 20)])
    for certificate in (
        *map(get_certificate, [tasks, rows, in_time, adapted, calibrated(StandardScaler())]),
        get_certificate(in_time, 0.2, about="next_period"),
        skmeta.certify(tasks, blob_tasks(20, seed=1)),
        skmeta.compare(quick().fit(blob_tasks(30)), tasks, blob_tasks(20, seed=1)),
        FewShotClassifier(for_one).fit(X[400:410], Y[400:410]).certificate_(0.5),
    ):
        assert names_steps(certificate) == 1
    assert not names_steps(get_certificate(quick().fit(X, Y)))


def test_a_table_that_is_looked_up_may_grow_but_not_change():
    table, y, _ = walks()
    held = {"sizes": pd.DataFrame({"id": table["id"].unique(), "size": 1.0})}
    join = FunctionTransformer(lambda rows: rows.merge(held["sizes"][["id", "size"]], "left"))
    model = make_pipeline(join, regressor()).fit(table, y)
    certificate = get_certificate(model)
    new = pd.DataFrame({"id": ["new"], "size": [2.0]})
    held["sizes"] = pd.concat([held["sizes"], new]).assign(note="seen")
    assert get_certificate(model) == certificate
    held["sizes"].iloc[3, 1] = 9.0
    with pytest.raises(ValueError, match=CHANGED):
        get_certificate(model)


def test_trying_a_step_leaves_the_tasks_as_the_pipeline_alone_would():
    def double(tasks):
        for task in tasks:
            task.X_support[:] *= 2
        return tasks

    tasks = blob_tasks(30)
    make_pipeline(FunctionTransformer(double), quick()).fit(tasks)
    for task, original in zip(tasks, blob_tasks(30), strict=True):
        np.testing.assert_array_equal(task.X_support, 2 * original.X_support)


def doubled(table, factor=2):
    return table.assign(x=table["x"] * factor)


def test_a_table_keeps_its_claims_through_changes_of_the_model_and_not_of_a_step():
    table, y, days = walks()
    past = days < 19
    model = make_pipeline(FunctionTransformer(doubled), regressor(order="day"))
    model.fit(table[past], y[past])
    model[-1].update(doubled(table[~past]), y[~past]).refit(doubled(table), y)
    model[-1].forget(table["id"][:1])
    claims = [get_certificate, partial(get_certificate, delta=0.2, about="next_period")]
    assert all(claim(model) > 0 for claim in claims)
    model[0].set_params(kw_args={"factor": 9})
    for claim in claims:
        with pytest.raises(ValueError, match="'kw_args', which FunctionTransformer uses"):
            claim(model)


# Steps that mix rows


class Refitting(Own):
    def transform(self, X):
        self.scaler = StandardScaler()
        return self.scaler.fit_transform(X)


MIXING = {
    "scale": lambda: FunctionTransformer(scale),
    "running sum": lambda: FunctionTransformer(partial(np.cumsum, axis=0)),
    "beside a large column": lambda: make_column_transformer(
        (FunctionTransformer(scale), [0]), (FunctionTransformer(lambda X: X + 1e9), [1])
    ),
    "refits": Refitting,
    "share of the largest": lambda: FunctionTransformer(lambda X: (X + 100) / (X + 100).max(0)),
    "as objects": lambda: FunctionTransformer(lambda X: scale(X).astype(object)),
}


@pytest.mark.parametrize("make", MIXING.values(), ids=MIXING)
def test_calibrate_refuses_a_step_that_mixes_rows(make):
    with pytest.raises(ValueError, match="another result alone than among others"):
        calibrated(make())


def test_calibrate_refuses_gaps_that_are_filled_from_the_batch():
    rows = pd.DataFrame(X.copy(), columns=list("abcd"))
    rows.iloc[50::100, 0] = np.nan
    with pytest.raises(ValueError, match="another result alone than among others"):
        calibrated(FunctionTransformer(lambda rows: rows.fillna(rows.mean())), rows)


def test_a_fit_behind_a_function_that_mixes_rows_predicts_and_claims_nothing():
    table, y, _ = walks()
    by_day = table.assign(y=y).sort_values("day")
    lead = FunctionTransformer(lambda rows: rows.assign(x=rows.groupby("id")["x"].shift(-1)))
    for step, last, rows, targets in (
        (FunctionTransformer(scale), quick(), X, Y),
        (lead, regressor(), by_day.drop(columns="y"), by_day["y"]),
    ):
        model = make_pipeline(step, last).fit(rows, targets)
        assert len(model.predict(rows)) == len(rows)
        for claim in (partial(get_certificate, model), last.certificate_):
            with pytest.raises(
                ValueError, match="A step in front of the model gives a row another"
            ):
                claim()


def test_a_model_of_one_task_claims_nothing_through_such_a_function_of_its_estimator():
    last = skmeta.MetaAdaptClassifier(max_epochs=1, random_state=0)
    source = make_pipeline(StandardScaler(), FunctionTransformer(scale), last).fit(X[400:], Y[400:])
    model = FewShotClassifier(source).fit(X[:200], Y[:200])
    for claim in (model.certificate_, partial(model.calibrate, X[200:400], Y[200:400])):
        with pytest.raises(ValueError, match="another result alone than among others"):
            claim()


def popping(rows):
    return rows.assign(x=scale(rows.pop("raw")))


def test_steps_that_cannot_be_tried_have_no_claim():
    table, y, _ = walks()
    for step, last, rows, targets, error in (
        (popping, regressor(), table.assign(raw=table["x"]), y, "KeyError"),
        (lambda X: X - X[100], quick(), X, Y, "IndexError"),
    ):
        model = make_pipeline(FunctionTransformer(step), last).fit(rows, targets)
        with pytest.raises(ValueError, match=f"could not be run again .*{error}"):
            get_certificate(model)


def test_a_task_transformer_tries_rows_that_its_fit_has_not_edited():
    raw = pd.DataFrame(X[:40], columns=["raw", "a", "b", "c"])
    tasks = [skmeta.Task(raw[:20], Y[:20], raw[20:], Y[20:40])]
    step = make_pipeline(FunctionTransformer(popping), StandardScaler())
    with pytest.raises(ValueError, match="another result alone than among others"):
        skmeta.TaskTransformer(step, fit_size=1).fit(tasks)


def less_the_mean_of_all(tasks, part="X_support"):
    mean = np.concatenate([task.X_query for task in tasks]).mean(0)
    return [replace(task, **{part: getattr(task, part) - mean}) for task in tasks]


def apart(tasks):
    """Give each task a place of its own."""
    return [
        replace(task, X_support=task.X_support + i % 3, X_query=task.X_query + i % 3)
        for i, task in enumerate(tasks)
    ]


@pytest.mark.parametrize("part", ["X_support", "X_query"])
def test_a_function_that_mixes_tasks_has_no_claim(part):
    step = FunctionTransformer(less_the_mean_of_all, kw_args={"part": part})
    model = make_pipeline(step, quick()).fit(apart(blob_tasks(30)))
    held_out = apart(blob_tasks(20, seed=1))
    for claim in (get_certificate, partial(skmeta.certify, tasks=held_out)):
        with pytest.raises(ValueError, match="gives a task another result beside other tasks"):
            claim(model)


@pytest.mark.parametrize("seed", range(5))
def test_a_function_is_seen_to_mix_tasks_that_are_alike_while_it_drops_some(seed):
    def standardised(pairs):
        kept = [(rows, y) for rows, y in pairs if len(y) > 5]
        scaler = StandardScaler().fit(np.concatenate([rows for rows, _ in kept]))
        return [(scaler.transform(rows), y) for rows, y in kept]

    places = np.split(np.random.default_rng(seed).permutation(600), [4, *range(30, 600, 30)])
    pairs = pd.Series([(X[place], Y[place]) for place in places], index=range(1, 22))
    model = make_pipeline(FunctionTransformer(standardised), quick()).fit(pairs)
    with pytest.raises(ValueError, match="gives a task another result beside other tasks"):
        get_certificate(model)


def test_a_function_that_centres_the_targets_of_all_tasks_has_no_claim():
    def centred(pairs):
        mean = np.mean([y for _, y in pairs])
        return [(rows, y - mean) for rows, y in pairs]

    pairs = [(X[i::30], X[i::30, 0] + 5 * i) for i in range(30)]
    model = make_pipeline(FunctionTransformer(centred), quick(skmeta.PACBUSMetaRegressor))
    with pytest.raises(ValueError, match="gives a task another result beside other tasks"):
        get_certificate(model.fit(pairs))


def in_a_drawn_order(tasks):
    rng = np.random.default_rng(0)
    orders = [rng.permutation(len(task.y_support)) for task in tasks]
    return [
        replace(task, X_support=task.X_support[order], y_support=task.y_support[order])
        for task, order in zip(tasks, orders, strict=True)
    ]


@pytest.mark.parametrize(
    "function",
    [
        in_a_drawn_order,
        lambda tasks: [less_the_mean_of_all([task])[0] for task in tasks],
        lambda tasks: tasks[1:],
        lambda tasks: tasks[::-1],
        lambda tasks: [replace(t, X_query=RNG.normal(t.X_query, 0.02)) for t in tasks],
        lambda tasks: [(task.X_query, task.y_query) for task in tasks],
    ],
)
def test_a_function_that_keeps_tasks_apart_is_taken(function):
    tasks = apart([blob_tasks(1, shots=3 + i % 2, seed=i)[0] for i in range(30)])
    model = make_pipeline(FunctionTransformer(function), quick()).fit(tasks)
    assert get_certificate(model) <= 1


def test_a_function_may_cut_the_tasks_from_a_table():
    def cut(table):
        return [(rows[list("abcd")], rows["y"]) for _, rows in table.groupby("id")]

    table = pd.DataFrame(X, columns=list("abcd")).assign(y=Y, id=np.arange(600) % 30)
    assert get_certificate(make_pipeline(FunctionTransformer(cut), quick()).fit(table)) <= 1


def by_position(table):
    return pd.concat([table, pd.DataFrame({"twice": table["a"].to_numpy() * 2})], axis=1)


def with_flags(rows):
    words = rows["note"].str.split(expand=True).add_prefix("word")
    return rows.join(words).assign(flag=rows["note"].str.contains("promo"))


NOTES = pd.DataFrame({"x": X[:, 0], "note": np.resize(["a promo", None, "plain", "a b c"], 600)})
FLAGGED = make_column_transformer(("passthrough", ["x"]), (OneHotEncoder(), ["flag"]))
ROW_WISE = {
    "flags and words": (make_pipeline(FunctionTransformer(with_flags), FLAGGED), NOTES),
    "solver": (NMF(3, max_iter=2000, random_state=0), np.abs(X)),
    "rounding": (FunctionTransformer(lambda X: X * (1 + 1e-3 * (len(X) % 2))), X),
    "squeezes": (FunctionTransformer(np.squeeze), X),
    "in place": (StandardScaler(copy=False), X.copy()),
}


@pytest.mark.parametrize(("step", "rows"), ROW_WISE.values(), ids=ROW_WISE)
def test_steps_that_only_seem_to_mix_rows_are_taken(step, rows):
    assert get_certificate(calibrated(step, rows)) < 0.6


def test_a_task_pipeline_takes_a_step_whose_rows_differ_in_length():
    texts = np.resize(["a b", "c", "a c d", "b"], 12).tolist()
    tasks = [skmeta.Task(texts, Y[:12], texts[::-1], Y[12:24])]
    words = skmeta.TaskTransformer(FunctionTransformer(lambda rows: [row.split() for row in rows]))
    assert words.fit(tasks).transformer_.transform(["a b"]) == [["a", "b"]]


def test_a_step_that_joins_by_position_is_taken():
    rows = pd.DataFrame(X, columns=list("abcd"))
    model = make_pipeline(FunctionTransformer(by_position), quick()).fit(rows, Y)
    assert get_certificate(model) < 1
