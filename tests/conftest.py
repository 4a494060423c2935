import contextlib
import os
import pathlib

# Set before JAX starts, here and in child processes. Several processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Optimising thousands of small programs would take longer than all the rest.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores
os.environ.setdefault("SPARSIFY_DISABLE_TRITON", "1")  # its kernels need a GPU

import hypothesis
import jax
import numpy as np
import pytest

import jaxae

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")  # so that tolerances hold on a GPU
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def few_programs():
    """Each compiled program holds memory maps, of which Linux allows a process about 65,000."""
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()


@pytest.fixture(scope="session")
def key():
    return jax.random.key(0)


@pytest.fixture(scope="session")
def digits():
    return jaxae.datasets.load("digits")


@pytest.fixture(scope="session")
def x(digits):
    return digits.x[:301]


@pytest.fixture(scope="session")
def y(digits):
    return digits.y[:301]


@pytest.fixture(scope="session")
def layer(key, x):
    return jaxae.init(key, x, 16)


@pytest.fixture(scope="session")
def stack(key, x):
    return jaxae.pretrain(key, x, (16, 16))[0]


@pytest.fixture(scope="session")
def classifier(key, stack, x, y):
    return jaxae.fit_head(key, stack, x, y)[0]


@pytest.fixture
def on_disk(tmp_path):
    def memmap(x, mode="r"):
        np.save(tmp_path / "x.npy", x)
        return np.load(tmp_path / "x.npy", mmap_mode=mode)

    return memmap


@pytest.fixture
def float64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(scope="session")
def compilations():
    """`with compilations() as seen:` lists the programs compiled in the block."""
    events = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, _, **details: "backend_compile" in name and events.append(details)
    )

    @contextlib.contextmanager
    def watch():
        start, seen = len(events), []
        yield seen
        seen.extend(events[start:])

    with watch() as seen:
        jax.jit(lambda: 1)()
    assert seen, "the listener must notice a compilation"
    return watch
