import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, sparse_rows

import jaxae
from jaxae import Autoencoder, Dense
from jaxae.core import JumpReLU
from jaxae.data import chunks

X = sparse_rows(1000)[0]
RNG = np.random.default_rng(0)
W, BACK = RNG.normal(size=(32, 80)).astype("f"), RNG.normal(size=(80, 32)).astype("f") / 20
B = (-X.mean(0) @ W - np.linspace(0, 9, 80)).astype("f")
A = X.astype(float) @ W + B
CASES = {
    "top-k": (Dense(W, B, "top-k", 5), A.clip(0) * (np.sort(A)[:, -5:-4] <= A)),
    "jump-relu": (Dense(W, B, JumpReLU(np.full(80, 0.5, "f"))), A * (A > 0.5)),
    "relu": (Dense(W, B, "relu"), A.clip(0)),
}


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ENTRIES", 1)
    encoder, h = CASES[request.param]
    return Autoencoder(encoder, Dense(BACK, X.mean(0), "linear")), h


def forms(on_disk):
    pieces = np.split(X, [1, 300, 301, 777])
    return X, X.reshape(10, 100, 32), on_disk(X), pieces, iter(pieces)


def test_metrics(case, on_disk):
    model, h = case
    shares = (h > 0).mean(0)
    expected = {
        "explained_variance": 1 - ((h @ BACK + X.mean(0) - X) ** 2).mean() / X.var(0).mean(),
        "l0": (h > 0).sum(1).mean(),
        "dead": (shares == 0).mean(),
        "dense": (shares > 0.1).mean(),
        "frequencies": shares,
        "huge_rows": 0,
    }
    assert 0 < expected["dead"] < 1 - expected["dense"] < 1
    for x in forms(on_disk):
        assert_close(jaxae.dictionary_metrics(model, x), expected)
    assert_close(jax.jit(jaxae.dictionary_metrics)(model, X), expected)
    masked = jaxae.dictionary_metrics(model, X, sample_weight=np.arange(1000) >= 600)
    assert_close(masked, jaxae.dictionary_metrics(model, X[600:]))


def test_sparse_codes(case, on_disk):
    model, h = case
    for x in forms(on_disk):
        values, indices = jaxae.encode_sparse(model, x)
        assert values.shape[:-1] == getattr(x, "shape", X.shape)[:-1]
        values, indices = (np.reshape(a, (len(X), -1)) for a in (values, indices))
        dense = np.zeros_like(h)
        np.add.at(dense, (np.arange(len(X))[:, None], indices), values)
        assert_close(dense, h)
        assert (np.diff(values) <= 0).all()
    few = jax.jit(lambda x: jaxae.encode_sparse(model, x, slots=2))(X)
    assert_close(few.values, -np.sort(-h)[:, :2])


def test_top_examples(case, on_disk):
    model, h = case
    order = np.argsort(-h, 0, kind="stable")[:4]
    strongest = np.take_along_axis(h, order, 0).T
    for x in forms(on_disk):
        values, rows = jaxae.top_examples(model, x, 4)
        assert_close(values, strongest)
        np.testing.assert_array_equal(rows, np.where(strongest > 0, order.T, -1))
    rows = jaxae.top_examples(model, X, 4, sample_weight=np.arange(1000) >= 600).indices
    assert ((rows >= 600) | (rows == -1)).all()


def test_a_bad_array_late_in_a_stream_is_reported(case):
    for read in (jaxae.dictionary_metrics, jaxae.top_examples, jaxae.encode_sparse):
        with pytest.raises(ValueError, match="array 6 of x has NaN"):
            read(case[0], iter([X] * 6 + [X * np.nan]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ties_leave_exactly_k_on(dtype):
    a = jnp.asarray(RNG.integers(1, 4, (50, 300)), dtype)
    h = np.asarray(jaxae.core.TopK(7)(a), float)
    np.testing.assert_array_equal(h > 0, (a == 3) & ((a == 3).cumsum(1) <= 7))


def test_the_plot_counts_every_latent(case):
    metrics = jaxae.dictionary_metrics(case[0], X)
    (axes,) = jaxae.plots.frequencies(metrics).axes
    alive = int((metrics["frequencies"] > 0).sum())
    assert sum(bar.get_height() for bar in axes.patches) == alive
    assert axes.get_title().startswith(f"{80 - alive} of 80")
