import math

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from torch.autograd.functional import hessian, jacobian

from skmeta import bounds

ACTIVATIONS = {"elu": (torch.nn.functional.elu, 1.0), "tanh": (torch.tanh, 0.77)}


def on_sphere(rng, radius, *shape):
    values = rng.normal(size=shape)
    return torch.from_numpy(values * radius / np.linalg.norm(values))


def logits_of(layers, x, activation):
    for depth, layer in enumerate(layers):
        x = (activation(x) if depth else x) @ layer[:, :-1].T + layer[:, -1]
    return x


def slope_and_curvature(loss, point):
    square = hessian(loss, point, vectorize=True).reshape(point.numel(), -1)
    return float(jacobian(loss, point).norm()), float(torch.linalg.matrix_norm(square, 2))


@pytest.mark.parametrize(("k", "r", "span"), [(2, 4, (0.0035, 5.660)), (4, 1, (0.665, 2.591))])
def test_the_cross_entropy_range_holds_on_the_sphere_and_its_low_end_is_attained(k, r, span):
    low, high = bounds.cross_entropy_range(k, r)
    logits = np.vstack([np.eye(k)[0] - 1 / k, np.random.default_rng(0).normal(size=(5000, k))])
    losses = -log_softmax(r * logits / np.linalg.norm(logits, axis=1, keepdims=True), axis=1)
    assert (low, high) == pytest.approx(span, abs=1e-3)
    assert losses.min() == pytest.approx(low)
    assert losses.max() <= high + 1e-12


@pytest.mark.parametrize("k", [2, 5])
def test_a_linear_heads_constants_bound_its_derivatives_and_are_nearly_attained(k):
    rng, (low, high) = np.random.default_rng(0), bounds.cross_entropy_range(k, 8)
    x = on_sphere(rng, 2, 3)

    def loss(head):
        return -(head @ x).log_softmax(0)[0] / (high - low)

    wrong, torn = torch.zeros(k, dtype=x.dtype), torch.zeros(k, dtype=x.dtype)
    wrong[0], wrong[1], torn[:2] = -1, 1, 1
    heads = [math.sqrt(2) * torch.outer(column, x) for column in (wrong, torn)]
    heads += [on_sphere(rng, 4, k, 3) for _ in range(10)]
    found = np.max([slope_and_curvature(loss, head) for head in heads], axis=0)
    ratios = found / bounds.linear_constants(k, 2, 4)
    assert np.all((ratios > 0.98) & (ratios <= 1 + 1e-12))


def test_the_network_constants_match_the_worked_example():
    norm, lipschitz, smoothness = bounds.mlp_constants(3, 1, [2, 2])
    low, high = bounds.cross_entropy_range(3, norm)
    found = norm, lipschitz * (high - low), smoothness * (high - low)
    assert found == pytest.approx((6, 5.831, 16.157), abs=1e-3)


def test_a_network_of_one_layer_has_the_constants_of_a_linear_head_with_a_bias():
    linear = bounds.linear_constants(3, math.sqrt(5), 1.5)
    assert bounds.mlp_constants(3, 2, [1.5])[1:] == pytest.approx(linear)


@pytest.mark.parametrize("radii", [(0.2, 0.2), (2, 2), (1.5, 0.5, 3)])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_network_constants_bound_its_output_and_derivatives(name, radii):
    (activation, curvature), rng = ACTIVATIONS[name], np.random.default_rng(0)
    norm, *constants = bounds.mlp_constants(2, 1, radii, curvature)
    low, high = bounds.cross_entropy_range(2, norm)
    shapes = [(1, 2)] * (len(radii) - 1) + [(2, 2)]  # Narrow layers come closest to the bounds.

    def logits(flat):
        parts = flat.split([math.prod(shape) for shape in shapes])
        layers = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        return logits_of(layers, flat.new_ones(1), activation)

    for _ in range(15):
        parts = [on_sphere(rng, r, math.prod(s)) for r, s in zip(radii, shapes, strict=True)]
        point = torch.cat(parts)
        found = slope_and_curvature(lambda w: -logits(w).log_softmax(0)[0] / (high - low), point)
        assert logits(point).norm() <= norm
        assert np.all(np.less_equal(found, constants))


@pytest.mark.parametrize("radii", [(2.0,), (1.0, 1.5)])
def test_flipping_one_label_moves_the_loss_by_less_than_beta(radii):
    rng, m, steps = np.random.default_rng(0), 8, 3
    norm, lipschitz, smoothness = bounds.mlp_constants(2, 1, radii)
    low, high = bounds.cross_entropy_range(2, norm)
    X = torch.stack([on_sphere(rng, 1, 2) for _ in range(m)])
    start = [on_sphere(rng, radius / 2, 2, 3) for radius in radii]

    def losses(layers):
        return -logits_of(layers, X, torch.nn.functional.elu).log_softmax(1) / (high - low)

    def descend(y):
        layers = start
        for _ in range(steps):
            layers = [layer.detach().requires_grad_() for layer in layers]
            slopes = torch.autograd.grad(losses(layers)[range(m), y].mean(), layers)
            moved = [w - slope / smoothness for w, slope in zip(layers, slopes, strict=True)]
            layers = [w * (r / w.norm()).clamp(max=1) for w, r in zip(moved, radii, strict=True)]
        return losses(layers).detach()

    y = np.arange(m) % 2
    change = max((descend(y) - descend(y ^ flip)).abs().max() for flip in np.eye(m, dtype=int))
    stability = bounds.convex_stability if len(radii) == 1 else bounds.smooth_stability
    assert 0 < change <= stability(lipschitz, smoothness, 1 / smoothness, steps, m)


def test_smooth_stability_follows_its_recursion_and_overflows_to_infinity():
    gap = 0.0
    for steps in range(5):
        assert bounds.smooth_stability(2, 3, 0.1, steps, 10) == pytest.approx(2 * gap)
        gap = gap * (1 + 0.1 * 3) + 2 * 0.1 * 2 / 10
    assert bounds.convex_stability(2, 3, 0.1, 1, 10) == pytest.approx(0.08)
    assert bounds.smooth_stability(2, 3, 1, 10_000, 10) == math.inf


def test_convex_stability_refuses_a_step_that_can_push_two_runs_apart():
    with pytest.raises(ValueError, match="at most 2 / smoothness"):
        bounds.convex_stability(1, 4, 0.51, 1, 10)


@pytest.mark.parametrize(("k", "r"), [(2, 4), (3, 2), (10, 0.5)])
def test_every_wrong_answer_alone_has_an_error_bound_of_one(k, r):
    logits = np.random.default_rng(0).uniform(-1, 1, (300, k)) * r / math.sqrt(k)
    low, high = bounds.cross_entropy_range(k, r)
    scaled = (-log_softmax(logits, axis=1)[:, 0] - low) / (high - low)
    assert bounds.error_from_scaled_loss(scaled[logits.argmax(1) != 0].min(), k, r) == 1


def test_the_error_bound_is_attained_by_perfect_answers_mixed_with_ties():
    low, high = bounds.cross_entropy_range(2, 4)
    loss = 0.3 * (math.log(2) - low) / (high - low)
    assert bounds.error_from_scaled_loss(loss, 2, 4) == pytest.approx(0.3)
