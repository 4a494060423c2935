import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_equal

import jaxae
from jaxae.data import chunks, compilation, tables
from jaxae.data.examples import Layout
from jaxae.data.protocols import Batching


@pytest.mark.parametrize("count", [3, 129, 130, 1009])
@pytest.mark.parametrize("in_runs", [False, True])
def test_each_epoch_visits_every_row_once(monkeypatch, on_disk, count, in_runs):
    monkeypatch.setattr(tables, "LARGE_BYTES", 0 if in_runs else 2**30)
    table = tables.checked(on_disk(np.arange(count, dtype="f")[:, None]))
    drawn = table.reader(Layout(1, True, False)).blocks(np.uint32(5), Batching(18, 6, 128), 0, 0)
    seen = np.concatenate([np.asarray(b.examples.x)[:, : b.examples.count].ravel() for b in drawn])
    first, second = seen[:count], seen[count : 2 * count]
    assert sorted(first) == sorted(second) == list(range(count))
    if count > 3:
        assert abs(np.corrcoef([first, second, range(count)])[np.triu_indices(3, 1)]).max() < 0.3


@pytest.mark.parametrize("count", [1, 255, 256, 5000])
def test_no_call_reads_an_array_after_it_returns(key, layer, classifier, x, count):
    busy, data = jnp.ones((1000, 1000)), np.resize(x, (count, 64))
    calls = [
        lambda m, x: jaxae.encode(m, x),
        lambda m, x: jaxae.restore(m, x),
        lambda m, x: jaxae.anomaly_score(m, x),
        lambda m, x: jaxae.logits(classifier, x),
        lambda m, x: jaxae.loss(key, m, x),
        lambda m, x: jaxae.map_layers(reconstruction, m, x),
        lambda m, x: jax.vmap(lambda s: jaxae.corrupt(key, x, s))(np.float32([0.1])),
        lambda m, x: jax.vmap(lambda k: jaxae.loss(k, m, x))(key[None]),
    ]
    for call in calls:
        expected, model = jax.device_get(call(layer, data)), jax.tree.map(aligned, layer)
        buffer, _ = aligned(data), busy @ busy  # keeps the device at work, so that it reads late
        result = call(model, buffer)
        for array in (buffer, *jax.tree.leaves(model)):
            array[:] = 0
        assert_equal(result, expected)


def aligned(array):
    """A copy that JAX on a CPU will use in place."""
    copy = chunks.empty(array.shape, array.dtype)
    copy[:] = array
    return copy


def reconstruction(layer, x):
    return jaxae.reconstruct(layer, x)


def test_an_option_that_xla_has_dropped_is_left_out():
    assert compilation.jit({"xla_since_dropped": True} | compilation.HOT)(jnp.negative)(1) == -1
