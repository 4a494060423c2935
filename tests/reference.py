"""An independent float64 NumPy implementation, with gradients derived by hand."""

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

import jaxae

# For runs that are too short to learn, or are made not to.
may_learn_nothing = pytest.mark.filterwarnings("ignore:.*learnt nothing")


def unexplained(model, x):
    error = np.asarray(jaxae.reconstruct(model, x)) - x
    return (error**2).mean() / x.astype(float).var(0).mean()


def assert_close(first, second, tolerance=1e-4):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def approx(expected, rel):
    return pytest.approx(float(expected), rel=rel)


def assert_equal(first, second):
    assert_close(first, second, 0)


def autoencoder(w, b, v, c, x, noisy, error, rho, beta, decay):
    """The loss and its gradients for (w, b, v, c); v is None when tied."""
    m, back = len(x), w.T if v is None else v
    h = expit(noisy @ w + b)
    z, mean = expit(h @ back + c), h.mean(0)
    if error == "squared":
        loss, dz = ((z - x) ** 2).sum() / (2 * m), (z - x) * z * (1 - z) / m
    else:
        loss, dz = -(x * np.log(z) + (1 - x) * np.log(1 - z)).sum() / m, (z - x) / m
    loss += beta * (rho * np.log(rho / mean) + (1 - rho) * np.log((1 - rho) / (1 - mean))).sum()
    loss += decay / 2 * ((w**2).sum() + (0 if v is None else (v**2).sum()))
    dh = (dz @ back.T + beta * (-rho / mean + (1 - rho) / (1 - mean)) / m) * h * (1 - h)
    dw, dv = noisy.T @ dh + decay * w, h.T @ dz
    if v is None:
        return loss, [dw + dv.T, dh.sum(0), dz.sum(0)]
    return loss, [dw, dh.sum(0), dv + decay * v, dz.sum(0)]


def classifier(layers, x, y, decay, smoothing=0.0):
    """The loss and its gradients for sigmoid layers (w, b) under a softmax layer."""
    inputs = [x]
    for w, b in layers[:-1]:
        inputs.append(expit(inputs[-1] @ w + b))
    w, b = layers[-1]
    p = softmax(inputs[-1] @ w + b, axis=1)
    target = (1 - smoothing) * np.eye(len(b))[y] + smoothing / len(b)
    loss = -(target * np.log(p)).sum() / len(x) + decay / 2 * (w**2).sum()
    delta, gradients = (p - target) / len(x), []
    for (w, _), h in zip(layers[::-1], inputs[::-1], strict=True):
        gradients = [h.T @ delta + (0 if gradients else decay * w), delta.sum(0), *gradients]
        delta = delta @ w.T * h * (1 - h)
    return loss, gradients


def sparse_rows(rows, features=64, width=32):
    """Rows that are each a sum of about three of some unit directions, and those directions."""
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(features, width))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    codes = (rng.random((rows, features)) < 3 / features) * rng.uniform(0.5, 1.5, (rows, features))
    return (codes @ directions + rng.normal(size=width)).astype("f"), directions
