import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from reference import assert_equal

import jaxae
from jaxae import LBFGS, Adam, Objective
from jaxae.data import files
from jaxae.training import checkpoints

SHORT = Adam(steps=200)


@pytest.mark.parametrize(
    "solver",
    [SHORT, LBFGS(30), optax.noisy_sgd(optax.exponential_decay(0.1, 100, 0.9), 1e-6, key=0)],
    ids=["adam", "lbfgs", "own"],
)
def test_a_resumed_run_equals_an_uninterrupted_one(
    monkeypatch, tmp_path, key, classifier, x, y, solver
):
    def run(**options):
        return jaxae.finetune(
            key, classifier, x, y, solver, dropout=0.1, validation=(x, y), **options
        )

    write, writes = files.write, []

    def interrupting(*args):
        write(*args)
        writes.append(args)
        if len(writes) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints.Checkpoint, "is_due", lambda self: True)
    monkeypatch.setattr(files, "write", interrupting)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path)
    assert_equal(run(checkpoint=tmp_path), run())
    writes.clear()
    assert_equal(run(checkpoint=tmp_path), run())
    assert not writes  # a finished stage is only read


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda x: {"x": 1 - x}, r"data.*checksum"),
        (lambda x: {"objective": Objective(0.2)}, "corruption was None, and is now 0.2"),
        (lambda x: {"solver": Adam(steps=9)}, "solver.steps was 200, and is now 9"),
        (lambda x: {"key": jax.random.key(1)}, "key was"),
    ],
)
def test_another_runs_checkpoint_is_refused(tmp_path, key, layer, x, change, named):
    run = {"key": key, "model": layer, "x": x, "solver": SHORT, "checkpoint": tmp_path}
    jaxae.fit(**run)
    with pytest.raises(ValueError, match=named):
        jaxae.fit(**run | change(x))


def scaled(encoder, x, h, s):
    return (s * h).sum(1)


@dataclasses.dataclass(frozen=True)
class Scaled:
    s: float

    def __call__(self, encoder, x, h):
        return scaled(encoder, x, h, self.s)


def penalty(make):
    return lambda s: {"objective": Objective(penalty=make(s))}


@pytest.mark.parametrize(
    "settings",
    [
        penalty(lambda s: functools.partial(scaled, s=s)),
        penalty(Scaled),
        penalty(lambda s: Scaled(s).__call__),
        penalty(lambda s: lambda encoder, x, h, s=s: scaled(encoder, x, h, s)),
        penalty(lambda s: jax.jit(functools.partial(scaled, s=np.arange(16) * s))),
        penalty(
            lambda s: lambda e, x, h: (h if s > 0.015 else jax.lax.stop_gradient(h)).sum(1) / 99
        ),
        lambda s: {"solver": optax.adam(s)},
        lambda s: {"solver": optax.adam(optax.exponential_decay(0.02, 100, 1 - s))},
        lambda s: {"solver": optax.noisy_sgd(1.0, 1e-6, key=round(100 * s))},
    ],
    ids=["partial", "object", "method", "default", "array", "gradient", "rate", "schedule", "key"],
)
def test_functions_are_told_apart_by_what_they_compute(tmp_path, key, layer, x, settings):
    run = functools.partial(jaxae.fit, key, layer, x, checkpoint=tmp_path)
    assert_equal(run(**settings(0.01)), run(**settings(0.01)))
    with pytest.raises(ValueError, match="another run"):
        run(**settings(0.02))
