import copy
import json
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest

from skmeta import bounds
from skmeta.bounds import Certificate, CertificateWarning
from skmeta.bounds.certificate import make_certificate
from skmeta.bounds.claim import ERROR_RATE, Claim, ClaimedLoss, NewTask, Quoted
from skmeta.evidence.designs import DrawPerTask, HeldOut, HeldOutQuotas, OneDraw
from skmeta.evidence.evidence import Doubts, Evidence, guessing_at_random
from skmeta.storage.legacy import HeldOutWithEvenBets, OneDrawWithoutBets, Stages

LOSSES = np.tile([0, 0.05, 0.1, 0.1, 0.2], 20)
KINDS = [HeldOut, HeldOutQuotas, Stages, OneDraw, DrawPerTask]
SCALED_LOSS = ClaimedLoss("scaled cross-entropy", scaling=(2, 4.0))


def evidence(kind=HeldOut, losses=LOSSES, loss=ERROR_RATE, groups=None, stability=0.0, **design):
    losses = np.atleast_2d(losses).astype(float)
    return Evidence(
        claim=Claim(NewTask(), loss),
        design=kind(**design),
        groups=np.arange(losses.shape[1]) if groups is None else groups,
        guess=guessing_at_random(0.5),
        losses=losses,
        stability=stability,
    )


def with_value(value, delta=0.05):
    certificate = evidence().certificate(delta)
    return make_certificate(certificate.claim, replace(certificate.bound, value=value))


def test_a_certificate_is_a_float_that_cannot_be_changed():
    certificate = with_value(0.25)
    assert isinstance(certificate, float)
    assert (certificate, hash(certificate), 1 - certificate) == (0.25, hash(0.25), 0.75)
    assert repr(certificate) == "Certificate(0.25, delta=0.05, n=100, loss='error')"
    with pytest.raises(AttributeError):
        certificate.delta = 0.5


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_a_copy_keeps_the_value_and_every_detail(twin):
    certificate = evidence(OneDraw, divergence=5.0).certificate(0.05)
    assert twin(certificate).to_dict() == certificate.to_dict()


@pytest.mark.parametrize(
    ("value", "shown"), [(0.29101, "29.2%"), (0.07, "7.0%"), (1e-9, "0.1%"), (0.99901, "100.0%")]
)
def test_the_sentence_rounds_up(value, shown):
    expected = f"With probability 95%, the expected error on a new task is at most {shown}."
    assert str(with_value(value)) == expected
    assert with_value(value).summary().lines["Plain kl-inverse"] == ["17.6%, solved with CVXPY"]


@pytest.mark.parametrize(
    ("delta", "shown"), [(0.1, "90%"), (1e-5, "99.999%"), (1e-40, f"99.{'9' * 38}%")]
)
def test_the_sentence_never_rounds_the_confidence_up(delta, shown):
    assert f"With probability {shown}," in str(with_value(0.2, delta))


@pytest.mark.parametrize("kind", KINDS)
def test_to_dict_survives_json_also_from_numpy_arguments(kind):
    found = evidence(kind, divergence=np.float32(2), stability=np.float32(0.5))
    details = found.certificate(np.float32(0.05), np.int64(2)).to_dict()
    assert json.loads(json.dumps(details, allow_nan=False)) == details


def test_html_escapes_what_users_wrote():
    text = "<script>alert(1)</script>"
    claim = Claim(Quoted(text, assumptions=(text,)))
    with pytest.warns(CertificateWarning, match="alert"):
        certificate = replace(evidence(), claim=claim, doubts=Doubts((text,))).certificate(0.05)
    assert "<script>" not in certificate._repr_html_()
    assert certificate._repr_html_().count("&lt;script&gt;") == 3
    assert f"Warning: {text}" in str(certificate)


@pytest.mark.parametrize("n", [1, 2, 6])
@pytest.mark.parametrize("kind", KINDS)
def test_extreme_evidence_gives_a_value_between_the_measured_loss_and_one(kind, n):
    for error in (0, 1):
        for divergence in (0, 1e5, math.inf):
            found = evidence(kind, [error] * n, divergence=divergence).certificate(0.05)
            assert error <= found <= 1
            assert found == pytest.approx(found.empirical + found.complexity + found.stability)
            assert ("no better than guessing" in str(found)) == (found >= 0.5)


@pytest.mark.parametrize(
    ("kind", "value", "plain"),
    [
        (HeldOut, 0.119256, 0.175964),
        (HeldOutQuotas, 0.175964, 0.175964),
        (OneDraw, 0.166898, 0.274434),
    ],
)
def test_each_kind_of_evidence_gets_its_own_bound(kind, value, plain):
    certificate = evidence(kind, divergence=5.0).certificate(0.05)
    assert (certificate, certificate.kl_bound) == pytest.approx((value, plain), abs=1e-6)


@pytest.mark.parametrize(
    ("details", "elementary", "value"),
    [
        ({}, True, 0.122459),
        ({"stopped": True}, False, 0.122459),
        ({"kind": Stages}, False, 0.122459),
        ({"per_row": True, "loss": ClaimedLoss("absolute error")}, False, 0.119256),
        ({"per_row": True, "losses": np.arange(30) < 3}, True, 0.238598),
        ({"kind": HeldOutWithEvenBets}, False, 0.129381),
        ({"kind": OneDrawWithoutBets, "divergence": 5.0}, False, 0.183557),
        ({"per_row": True, "kind": OneDraw, "divergence": 5.0}, False, 0.183557),
    ],
)
def test_the_design_picks_the_inequality(details, elementary, value):
    certificate = evidence(**details).certificate(0.05, elementary=elementary)
    assert certificate == pytest.approx(value, abs=1e-6)


def test_held_out_tasks_do_not_take_the_lesser_of_two_bounds():
    certificate = evidence(losses=np.arange(100) < 10).certificate(0.05, elementary=True)
    assert certificate > certificate.kl_bound


def test_a_draw_per_task_shares_delta_with_the_monte_carlo_step():
    passes = np.tile(LOSSES, (3, 1))
    expected = min(bounds.monte_carlo_bounds(passes, bounds.pac_bayes_budget(5, 100, 0.04), 0.01))
    assert evidence(DrawPerTask, passes, divergence=5.0).certificate(0.05) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("kind", KINDS)
def test_candidates_divide_delta_and_a_group_counts_once(kind):
    plain = evidence(kind).certificate(0.01)
    chosen = evidence(kind).certificate(0.05, n_candidates=5)
    groups = np.append(np.arange(100), np.full(500, 4))
    grouped = evidence(kind, LOSSES[groups], groups=groups).certificate(0.01)
    assert (chosen, grouped, grouped.n) == pytest.approx((plain, plain, 100))
    assert "among 5 candidates" in str(chosen.summary())


@pytest.mark.parametrize("kind", [HeldOut, DrawPerTask])
def test_a_stopping_rule_costs_a_little(kind):
    gap = evidence(kind, stopped=True).certificate(0.05) - evidence(kind).certificate(0.05)
    assert 0 < gap < 0.01


def test_the_share_of_bad_tasks_is_binomial_only_for_a_fixed_number_of_single_tasks():
    exact = evidence().certificate(0.05, error_above=0.1)
    assert (exact, exact.error_bound) == (bounds.binomial_bound(20, 100, 0.05), None)
    for details in ({"stopped": True}, {"groups": np.arange(100) // 2}, {"kind": Stages}):
        assert "binomial" not in evidence(**details).certificate(0.05, error_above=0.1).method


@pytest.mark.parametrize("details", [{"per_row": True}, {"loss": SCALED_LOSS}])
def test_the_share_of_bad_tasks_needs_errors_of_tasks(details):
    with pytest.raises(ValueError, match="error_above"):
        evidence(**details).certificate(0.05, error_above=0.1)


def test_stability_is_added_and_the_scaled_loss_is_turned_into_an_error():
    losses = LOSSES / 10
    found = evidence(losses=losses, stability=0.01, loss=SCALED_LOSS).certificate(0.05)
    assert found == pytest.approx(bounds.dirichlet_bound(losses, 0.05) + 0.01)
    assert found.error_bound == bounds.error_from_scaled_loss(found, 2, 4.0)
    assert "scaled cross-entropy" in str(found) and "So the expected error" in str(found.summary())
    assert evidence(stability=math.inf, loss=SCALED_LOSS).certificate(0.05) == 1


@pytest.mark.parametrize(
    "arguments", [(0,), (1,), (math.nan,), (0.05, 0), (0.05, 1.5), (0.05, 1, 2)]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="must"):
        evidence().certificate(*arguments)


def test_a_loss_that_only_rounding_lifts_over_the_level_is_not_above_it():
    assert evidence(losses=[0.1 + 0.2] * 9).certificate(0.05, error_above=0.3).empirical == 0
    assert evidence(losses=[0.3001] * 9).certificate(0.05, error_above=0.3).empirical == 1


def test_a_certificate_is_not_built_from_its_words():
    details = evidence().certificate(0.05).to_dict()
    with pytest.raises(TypeError, match="pickle"):
        Certificate(**details)
