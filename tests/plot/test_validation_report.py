"""The page for a reviewer: its figures are the model's own, and users' text stays text."""

import re
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from toy_tables import classifier, regressor, twin, walks
from toys import blob_tasks, line_pairs, number_pairs, quick

import skmeta
from skmeta import PACBUSMetaRegressor, validation_report

MARKUP = '<script>alert("$\\x$")</script>&amp;'
X, Y, DAYS = walks(40, 26)
X = X.assign(id=X["id"] + MARKUP, **{MARKUP: np.random.default_rng(1).normal(size=len(X))})
IS_PAST = DAYS < 22
OWN_TAGS = "html head meta title style body h1 h2 h3 p table tr th td img ul li footer"


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.images, self.texts = set(), [], []
        self.feed(report.html)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images.append(dict(attributes))

    def handle_data(self, data):
        self.texts.append(data)

    def after(self, heading):
        return self.texts[self.texts.index(heading) + 1]

    @property
    def ranking(self):
        (text,) = [each["alt"] for each in self.images if "most important" in each["alt"]]
        return text.partition(": ")[2].split(", ")


@pytest.fixture(scope="module")
def forecaster():
    return regressor().fit(X[IS_PAST], Y[IS_PAST])


def test_a_forecasters_page_has_its_claims_and_what_happened_on_new_rows(forecaster):
    before, figures = forecaster.backtest(), plt.get_fignums()
    page = Page(validation_report(forecaster, X[~IS_PAST], Y[~IS_PAST]))
    for about in ("new_id", "next_period"):
        assert forecaster.certificate_(about=about).summary().sentence in page.text
    updated = twin(forecaster).update(X[~IS_PAST], Y[~IS_PAST])
    record = updated.backtest()[-4:]
    assert page.after("Mean absolute error") == f"{record['loss'].mean():.3g}"
    assert f"{record['covered'].mean():.1%} of the rows" in page.after("90% intervals")
    assert "880 labelled rows of 40 ids, from 2024-01-01 to 2024-01-22" in page.text
    assert forecaster.naive_ in page.text and page.ranking == ["x", MARKUP]
    pd.testing.assert_frame_equal(forecaster.backtest(), before)
    assert plt.get_fignums() == figures


def test_the_top_of_the_page_says_whether_new_data_keep_the_promises(forecaster):
    def top(*arguments):
        return Page(validation_report(*arguments)).text.partition("What was fitted")[0]

    calm = top(forecaster, X[~IS_PAST], Y[~IS_PAST])
    assert "In the 4 new days" in calm and "within the bound" in calm and "breaks" not in calm
    noise = 9 * np.random.default_rng(0).normal(size=np.sum(~IS_PAST))
    assert "breaks the bound" in top(forecaster, X[~IS_PAST], Y[~IS_PAST] + noise)
    strangers = X[~IS_PAST].assign(id=X["id"] + "+")
    assert "On the 40 new ids" in top(forecaster, strangers, Y[~IS_PAST])

    (rows, y), model = line_pairs(1, rows=800)[0], quick(max_epochs=10)
    model.fit(rows[:400], y[:400])
    a_little_worse, n_wrong = model.predict(rows[400:]), int(400 * model.certificate_()) + 3
    a_little_worse[:n_wrong] = 1 - a_little_worse[:n_wrong]
    assert "than chance may explain" in top(model, rows[400:], a_little_worse)
    assert "breaks the bound" in top(model, rows[400:], 1 - y[400:])


def test_users_text_stays_text_and_ids_are_named_only_if_asked(tmp_path):
    labels = np.where(Y > 0, MARKUP, "no")
    model = classifier().fit(X[IS_PAST], labels[IS_PAST])
    for show_ids in (False, True):
        report = validation_report(
            model, X[~IS_PAST], labels[~IS_PAST], show_ids=show_ids, title=MARKUP
        )
        page = Page(report)
        assert page.tags <= set(OWN_TAGS.split()) and MARKUP in page.after("It predicts")
        assert all(each["src"].startswith("data:image/png") for each in page.images)
        assert len(re.findall(r"id0-\d+", report.html)) == 10 * show_ids
    assert (
        "<script"
        not in report._repr_html_()
        + model.certificate_(loss="1-recall", pos_label=MARKUP)._repr_html_()
    )
    report.save(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == report.html


def test_without_new_rows_the_page_says_what_needs_them(forecaster):
    page = Page(validation_report(forecaster))
    assert page.text.count("needs data that the model has not seen") == 2
    assert any("observed against" in each["alt"] for each in page.images)


def test_rows_that_trained_the_model_are_refused(forecaster):
    with pytest.raises(ValueError, match="would flatter it"):
        validation_report(forecaster, X, Y)
    with pytest.raises(TypeError, match="its targets y"):
        validation_report(forecaster, X)


def test_a_refused_claim_is_shown_as_refused():
    rows = np.column_stack([np.arange(200) // 10, Y[:200]])
    model = make_pipeline(StandardScaler(), regressor(0, epochs=0, order=None)).fit(
        rows, Y[200:400]
    )
    page = Page(validation_report(model))
    assert "Nothing is promised. The step StandardScaler learned" in page.text
    assert "at most" not in page.text.partition("What is promised")[0]


def test_a_threshold_is_reported_as_it_answers():
    rows, y, _ = walks(40, 8)
    new, truth, _ = walks(20, 8, seed=1)
    model = classifier(order=None).fit(pl.from_pandas(rows), y > 0)
    wrapped = FixedThresholdClassifier(FrozenEstimator(model), threshold=0.0)
    page = Page(validation_report(wrapped, pl.from_pandas(new), truth > 0))
    assert page.after("Share of wrong answers") == f"{np.mean(truth <= 0):.1%}"
    assert page.after("Measured recall") == "100.0%"


@pytest.mark.parametrize(
    ("model", "tasks"),
    [
        (quick(), line_pairs(60)),
        (quick(), blob_tasks(60)),
        (quick(PACBUSMetaRegressor), number_pairs(60)),
        (
            quick(),
            [(pd.DataFrame(rows).add_prefix("c").assign(t="a"), y) for rows, y in line_pairs(60)],
        ),
    ],
    ids=["two classes", "own classes", "numbers", "frames"],
)
def test_a_list_of_tasks_has_a_page_too(model, tasks):
    model.fit(tasks[:40])
    page = Page(validation_report(model, tasks[40:]))
    for certificate in (model.certificate_(), skmeta.certify(model, tasks[40:])):
        assert certificate.summary().sentence in page.text
    assert len(page.ranking) >= 3 and "of each task's labelled rows" in page.text
    with pytest.raises(ValueError, match="not held out"):
        validation_report(model, tasks[:40])


def test_plain_rows_have_a_page_that_finds_the_column_that_matters():
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 3)), columns=list("abc"))
    model = quick(max_epochs=10).fit(rows[:400], rows["b"][:400] > 0)
    assert Page(validation_report(model, rows[400:], rows["b"][400:] > 0)).ranking[0] == "b"
    with pytest.raises(ValueError, match="would flatter it"):
        validation_report(model, rows[:400], rows["b"][:400] > 0)
