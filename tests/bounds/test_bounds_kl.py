import math
from unittest import mock

import cvxpy as cp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.stats import norm

from skmeta.bounds import binary_kl, gaussian_kl, kl_inverse, kl_moment
from skmeta.bounds import kl as _kl

SOLVERS = {
    "fails": lambda truth: None,
    "gives NaN": lambda truth: math.nan,
    "lands 1e-8 low": lambda truth: truth - 1e-8,
    "lands far too low": lambda truth: truth - 1e-3,
    "lands far too high": lambda truth: truth + 1e-3,
    "leaves the interval": lambda truth: -2.0,
}
GRID = [(q, c) for q in (0, 1e-9, 0.01, 0.5, 0.97, 1 - 1e-9) for c in (1e-14, 1e-5, 0.3, 25)]


def exact_kl(q, p):
    with mp.workdps(50):
        q, p = mp.mpf(q), mp.mpf(p)
        return sum(a * mp.log(a / b) if b else mp.inf for a, b in [(q, p), (1 - q, 1 - p)] if a)


def assert_is_the_inverse(value, q, c):
    assert value == 1 or exact_kl(q, value) >= c
    assert q <= value <= 1
    assert value - 1e-12 <= q or exact_kl(q, value - 1e-12) < c


@pytest.fixture
def empty_cache():
    _kl._solve_with_cvxpy.cache_clear()
    yield
    _kl._solve_with_cvxpy.cache_clear()


@pytest.fixture(scope="module")
def reference(data_folder):
    return np.loadtxt(data_folder / "kl_inverse_reference.csv", delimiter=",", skiprows=1)


@pytest.mark.parametrize(("q", "c"), [*GRID, (5e-324, 1.0), (0.3, 1e-300), (0.3, 1e300)])
def test_kl_inverse_is_never_below_the_truth_and_barely_above(q, c):
    assert_is_the_inverse(kl_inverse(q, c), q, c)


@given(st.floats(0, 1), st.floats(1e-12, 40))
def test_kl_inverse_agrees_with_mpmath_anywhere(q, c):
    assert_is_the_inverse(kl_inverse(q, c), q, c)


def test_kl_inverse_matches_the_reference_table(reference):
    for q, c, upper in reference:
        assert upper <= kl_inverse(q, c) <= upper + 1e-7


@pytest.mark.parametrize("fault", SOLVERS)
def test_the_reference_table_is_matched_when_the_solver(fault, reference):
    for q, c, upper in reference:
        with mock.patch.object(_kl, "_solve_with_cvxpy", return_value=SOLVERS[fault](upper)):
            assert upper <= kl_inverse(q, c) <= upper + 1e-7


@pytest.mark.parametrize("fault", SOLVERS)
def test_mpmath_is_matched_when_the_solver(fault):
    for q, c in GRID:
        answer = SOLVERS[fault](kl_inverse(q, c))
        with mock.patch.object(_kl, "_solve_with_cvxpy", return_value=answer):
            assert_is_the_inverse(kl_inverse(q, c), q, c)


def test_an_error_inside_cvxpy_is_survived(empty_cache):
    with mock.patch.object(cp.Problem, "get_problem_data", side_effect=cp.SolverError) as solver:
        assert_is_the_inverse(kl_inverse(0.1, 0.05), 0.1, 0.05)
    solver.assert_called_once()


def test_cvxpy_solves_the_program_and_its_answer_is_used(empty_cache):
    original = cp.Problem.get_problem_data
    with (
        mock.patch.object(cp.Problem, "get_problem_data", autospec=True) as solver,
        mock.patch.object(_kl, "bisect_kl_inverse", side_effect=AssertionError("fell back")),
    ):
        solver.side_effect = original
        value = kl_inverse(0.1, 0.05)
    solver.assert_called_once()
    assert _kl._solve_with_cvxpy(0.1, 0.05) == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize(
    ("q", "c", "upper"),
    [(0.3, 0, 0.3), (1, 0.2, 1), (0, 0.2, 1 - math.exp(-0.2)), (0.2, 1e5, 1), (0, math.inf, 1)],
)
def test_kl_inverse_has_closed_forms_at_the_edges(q, c, upper):
    assert upper <= kl_inverse(q, c) <= min(1, upper + 1e-13)


@pytest.mark.parametrize(("q", "c"), [(-0.1, 1), (1.1, 1), (math.nan, 1), (0, -1), (0, math.nan)])
def test_kl_inverse_refuses_what_it_is_not_defined_for(q, c):
    with pytest.raises(ValueError, match="must"):
        kl_inverse(q, c)


@given(st.floats(0, 0.9), st.floats(0, 5))
def test_kl_inverse_rises_in_both_arguments_and_beats_pinsker(q, c):
    value = kl_inverse(q, c)
    assert value <= min(kl_inverse(q + 0.1, c), kl_inverse(q, c + 0.1))
    assert value <= q + math.sqrt(c / 2) + 1e-13


@pytest.mark.parametrize(("q", "p"), [(0, 0.3), (1, 0.3), (0.2, 0.9), (0.5, 0.5 + 1e-7), (0.3, 1)])
def test_binary_kl_agrees_with_mpmath_also_where_terms_cancel(q, p):
    assert binary_kl(q, p) == pytest.approx(float(exact_kl(q, p)), rel=1e-7, abs=0)
    assert binary_kl(q, q) == 0


def test_gaussian_kl_is_the_integral_summed_over_coordinates():
    def integral(mean, std):
        def term(x):
            return norm.pdf(x, mean, std) * (norm.logpdf(x, mean, std) - norm.logpdf(x, 0.5, 2))

        return quad(term, mean - 12 * std, mean + 12 * std)[0]

    expected = integral(1, 0.3) + integral(-2, 3)
    assert gaussian_kl([1, -2], [0.3, 3], 0.5, 2) == pytest.approx(expected)
    assert gaussian_kl([1, 1], 0.3, 0.5, 2) == pytest.approx(2 * integral(1, 0.3))
    with pytest.raises(ValueError, match="positive"):
        gaussian_kl(0, 0, 0, 1)


@pytest.mark.parametrize(("n", "moment"), [(1, 2), (2, 2.5), (100, 13.210), (1000, 40.303)])
def test_kl_moment_has_its_known_values(n, moment):
    assert kl_moment(n) == pytest.approx(moment, abs=5e-4)


@pytest.mark.parametrize("p", [0.02, 0.5, 0.9])
def test_kl_moment_is_the_mean_of_the_exponentiated_kl_of_coins(p):
    terms = [
        math.comb(12, j) * p**j * (1 - p) ** (12 - j) * mp.exp(12 * exact_kl(j / 12, p))
        for j in range(13)
    ]
    assert kl_moment(12) == pytest.approx(float(sum(terms)))


def test_kl_moment_stays_under_two_root_n_and_does_not_drop_where_stirling_takes_over():
    assert all(kl_moment(n) <= 2 * math.sqrt(n) + 1e-12 for n in range(1, 200))
    assert 0 < kl_moment(1_000_001) - kl_moment(1_000_000) < 2
