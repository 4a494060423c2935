import functools
import re
import socket
import subprocess
import sys

import jax
import jax.export
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from reference import assert_close, may_learn_nothing

import jaxae
from jaxae import LBFGS, Adam, Objective
from jaxae.data import averages, chunks
from jaxae.training import blocks, whole

OBJECTIVE = Objective(0.2, sparsity_weight=3.0, weight_decay=1e-3)
SOLVERS = pytest.mark.parametrize("solver", [Adam(steps=20), LBFGS(6)], ids=["adam", "lbfgs"])
several_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def mesh_of(count, kind=AxisType.Auto):
    return Mesh(jax.devices()[:count], ("data",), axis_types=(kind,))


@several_devices
@SOLVERS
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@may_learn_nothing
def test_a_mesh_gives_the_one_device_result(monkeypatch, key, layer, x, solver, kind):
    mesh, expected = mesh_of(3, kind), jaxae.fit(key, layer, x, OBJECTIVE, solver)
    assert_close(jaxae.fit(key, layer, x, OBJECTIVE, solver, mesh=mesh), expected, 1e-3)
    with jax.set_mesh(mesh):
        assert_close(jaxae.fit(key, layer, x, OBJECTIVE, solver, mesh=mesh), expected, 1e-3)
    monkeypatch.setattr(chunks, "device_bytes", lambda: 2**30)  # as on an accelerator
    assert_close(jaxae.fit(key, layer, x, OBJECTIVE, solver, mesh=mesh), expected, 1e-3)


@several_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_rows_that_are_already_sharded(key, layer, x, kind):
    mesh, solver = mesh_of(4, kind), Adam(steps=20)
    sharded = jax.device_put(x[:300], NamedSharding(mesh, PartitionSpec("data")))
    expected = jaxae.fit(key, layer, x[:300], OBJECTIVE, solver)
    assert_close(jaxae.fit(key, layer, sharded, OBJECTIVE, solver), expected, 1e-3)
    assert_close(jax.jit(jaxae.fit)(key, layer, sharded, OBJECTIVE, solver), expected, 1e-3)
    assert_close(jaxae.encode(layer, sharded), jaxae.encode(layer, x[:300]))


@several_devices
def test_a_whole_pipeline_on_a_mesh(key, x, y):
    def run(x, **options):
        stack, _ = jaxae.pretrain(key, x[:3], 16, solver=Adam(steps=5), **options)
        model, _ = jaxae.fit_head(key, stack, x, y, Adam(steps=5), **options)
        return jaxae.finetune(key, model, x, y, Adam(steps=5), validation=(x, y), **options)

    mesh = jax.make_mesh((2, 2), ("a", "b"))
    assert_close(run(x, mesh=mesh), run(x), 1e-3)
    assert_close(jax.jit(lambda x: run(x, mesh=mesh))(x), run(x), 1e-3)


@several_devices
@pytest.mark.parametrize(
    ("solver", "module", "name", "static"),
    [
        (Adam(steps=20), blocks, "_run_block", ()),
        (LBFGS(1), averages, "_accumulate", (0,)),
        (LBFGS(1), whole, "_step_at_once", ()),
    ],
)
@may_learn_nothing
def test_a_step_exchanges_only_gradients_and_statistics(
    monkeypatch, key, layer, x, solver, module, name, static
):
    if name == "_accumulate":
        monkeypatch.setattr(chunks, "CHUNK_ENTRIES", 1)
    original, programs = getattr(module, name), []

    def recording(*args):
        lowered = jax.jit(original.__wrapped__, static_argnums=static).lower(*args)
        programs.append(lowered.compile().as_text())
        return original(*args)

    monkeypatch.setattr(module, name, recording)
    jaxae.fit(key, layer, x, OBJECTIVE, solver, mesh=mesh_of(3))
    assert programs
    for text in programs:
        assert not re.search("all-gather|all-to-all|collective-permute", text)
        reduced = " ".join(re.findall(r"= (.*?) all-reduce\(", text))
        shapes = set(re.findall(r"\[([\d,]*)\]", reduced))
        assert shapes
        assert shapes <= {"", "16", "64", "16,64", "64,16"}


@several_devices
def test_sweeps_and_layers_spread_over_devices(key, x):
    def run(key, x, l1):
        return jaxae.pretrain(key, x, 8, Objective(l1=l1), Adam(steps=5))

    mesh, grid = mesh_of(2, AxisType.Explicit), {"l1": [0.0, 0.01, 0.1]}
    assert_close(*(jaxae.sweep(run, grid, x, mesh=m).outputs for m in (mesh, None)), 1e-3)
    xs, solver = np.stack([x, 1 - x, x / 2]), LBFGS(3)
    assert_close(*(jaxae.fit_layers(key, xs, 8, solver=solver, mesh=m) for m in (mesh, None)), 1e-3)


@several_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sweeps_and_jitted_fits_inside_set_mesh(key, layer, x, kind):
    def run(key, x, l1=0.0, mesh=None):
        return jaxae.fit(key, layer, x, Objective(l1=l1), Adam(steps=20), mesh=mesh)

    mesh, grid = jax.make_mesh((2, 2), ("a", "b"), (kind, kind)), {"l1": [0.0, 0.01]}
    alone, swept = run(key, x), jaxae.sweep(run, grid, x).outputs
    with jax.set_mesh(mesh):
        assert_close(jaxae.sweep(run, grid, x, mesh=mesh).outputs, swept, 1e-3)
        for given in (mesh, None):
            assert_close(jax.jit(functools.partial(run, mesh=given))(key, x), alone, 1e-3)


WORKER = """
import sys, jax, numpy as np
rank, address, folder = int(sys.argv[1]), *sys.argv[2:]
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
import jaxae
x, mesh = np.load(f"{folder}/x.npy", mmap_mode="r"), jax.make_mesh((2,), ("data",))
objective = jaxae.Objective(0.2, sparsity_weight=3.0, weight_decay=1e-3)
solvers = jaxae.Adam(steps=20), jaxae.LBFGS(6)
stack, _ = jaxae.pretrain(jax.random.key(0), x, (16, 16), objective, solvers, mesh=mesh)
jaxae.save(f"{folder}/{rank}", stack)
xs = np.stack([x, 1 - x])
layers, _ = jaxae.fit_layers(jax.random.key(0), xs, 8, solver=solvers[0], mesh=mesh)
jaxae.save(f"{folder}/layers-{rank}", layers)
gappy = np.where(x > 0.9, np.nan, x.astype(float))
sums = jaxae.sweep(lambda _, x, s: s * jax.numpy.nansum(x), {"s": [0.1, 0.2]}, gappy, mesh=mesh)
np.testing.assert_allclose(sums.outputs, np.nansum(gappy) * np.array([0.1, 0.2]), 1e-5)
"""


def test_two_processes(tmp_path, key, x):
    np.save(tmp_path / "x.npy", x)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, rank, address, tmp_path]) for rank in "01"
    ]
    try:
        assert [worker.wait(180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    expected, _ = jaxae.pretrain(key, x, (16, 16), OBJECTIVE, (Adam(steps=20), LBFGS(6)))
    layers, _ = jaxae.fit_layers(key, np.stack([x, 1 - x]), 8, solver=Adam(steps=20))
    for rank in "01":
        assert_close(jaxae.load(tmp_path / f"layers-{rank}"), layers, 2e-3)
        assert_close(jaxae.load(tmp_path / rank), expected, 2e-3)


@SOLVERS
def test_trainers_lower_for_tpu_and_cuda_with_the_right_precision(
    key, layer, classifier, x, y, solver
):
    def lowered(fn, *args):
        with jax.default_matmul_precision(None):
            text = jax.export.export(jax.jit(fn), platforms=["tpu", "cuda"])(*args).mlir_module()
        assert "f64" not in text
        return ["HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line]

    for trainer in (
        lambda x: jaxae.fit(key, layer, x, OBJECTIVE, solver),
        lambda x: jaxae.pretrain(key, x, 8, OBJECTIVE, solver),
        lambda x: jaxae.fit_head(key, layer, x, y, solver),
        lambda x: jaxae.finetune(key, classifier, x, y, solver),
        lambda x: jaxae.fit_layers(key, x[None], 8, OBJECTIVE, solver),
    ):
        assert all(lowered(trainer, x)) == isinstance(solver, LBFGS)
    for precise in (jaxae.anomaly_score, jaxae.encode, lambda *args: jaxae.loss(key, *args)):
        assert set(lowered(precise, layer, x)) == {True}
