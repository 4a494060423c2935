import tracemalloc

import numpy as np
import pytest
from reference import assert_close, assert_equal, may_learn_nothing

import jaxae
from jaxae import LBFGS, Adam, Objective
from jaxae.data import chunks, compilation


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(chunks, "SPILL_BYTES", 4096)
    monkeypatch.setattr(chunks, "device_bytes", lambda: 0)


@pytest.mark.parametrize("solver", [Adam(steps=70), LBFGS(5)], ids=["adam", "lbfgs"])
def test_a_memmap_trains_as_an_array_does(on_disk, key, x, y, solver):
    def run(x):
        stack, _ = jaxae.pretrain(key, x, (16, 16), Objective(0.1, sparsity_weight=1), solver)
        return jaxae.finetune(key, jaxae.fit_head(key, stack, x, y, solver)[0], x, y, solver)

    assert_equal(run(on_disk(x)), run(x))


@pytest.mark.skipif(not compilation.on_cpu(), reason="an accelerator's blocks are this large")
def test_a_large_memmap_is_never_held_in_memory(on_disk, key, layer, x):
    data = on_disk(np.tile(x, (2000, 1)))
    tracemalloc.start()
    try:
        jaxae.fit(key, layer, data, solver=Adam(steps=100))
        z = jaxae.reconstruct(layer, data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert isinstance(z, np.memmap)
    assert peak < data.nbytes / 2
    assert_close(np.array(z[-len(x) :]), jaxae.reconstruct(layer, x))


@may_learn_nothing
def test_edits_to_a_copy_on_write_map_survive(on_disk, key, layer, x):
    data = on_disk(x, "c")
    data[:] = 1 - x
    jaxae.fit(key, layer, data, solver=Adam(steps=3))
    np.testing.assert_array_equal(data, 1 - x)
