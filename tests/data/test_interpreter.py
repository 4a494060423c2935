import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxae
from jaxae.core import seeds
from jaxae.data.compilation import set_up
from jaxae.data.interpreter import MOST_WORK, script_of

UNARY = "abs ceil cos exp expm1 floor log log1p sign sin sqrt square tanh arctanh arcsinh isfinite"
FUNCTIONS = {
    "elementwise": lambda x: [getattr(jnp, name)(x) for name in UNARY.split()],
    "activations": lambda x: [
        f(x) for f in (jax.nn.sigmoid, jax.nn.relu, jax.nn.silu, lax.rsqrt, lax.erf_inv)
    ],
    "arithmetic": lambda x: (x / x[0], -x * 2 - 1, x**3, x**-2, 2.5**x, x % 0.3, x.clip(0, 1)),
    "comparisons": lambda x: (x < 0, x <= x[0], x > 0, x >= x[0], ~(x == x[0]) ^ (x != 0)),
    "whole numbers": lambda x: [
        f((9 * x).astype(int).clip(-99, 99), 4) for f in (lax.div, lax.rem, jnp.floor_divide)
    ],
    "casts": lambda x: (x.astype(int), x.astype(bool), x.astype(jnp.uint8)),
    "bits": lambda x: (
        seeds.uniform(seeds.derive(np.uint32(7), jnp.arange(4)), 3),
        lax.shift_right_logical(x.astype(int), 3) | (x.astype(int) << 2) & 255,
    ),
    "reductions": lambda x: (x.sum(0), x.max(1), x.min(), x.argmax(1), x.argmin(0), (x > 0).any(0)),
    "shapes": lambda x: (
        jnp.stack([x.T, x.T], 1).reshape(-1),
        jnp.split(jnp.concatenate([x, x], 1), [3], 1),
        lax.slice(x, (1, 0), (4, 5), (1, 2))[None].squeeze(0),
        lax.reshape(x, (20,), (1, 0)),
        jnp.indices((2, 3)),
    ),
    "a start out of range": lambda x: lax.dynamic_slice(x, (x[0, 0].astype(int), 9), (2, 2)),
    "sorts": lambda x: (jnp.sort(x, 0), jnp.argsort(x)),
    "products": lambda x: (x @ x.T, x[0] @ x.T, jnp.einsum("bi,bj->bij", x, x), jnp.vecdot(x, x)),
    "choices": lambda x: (
        jnp.where(x > 0, x, 2),
        lax.select_n((x > 0) + 1 * (x > 1), x, -x, 2 * x),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=10)
@given(st.integers(0, 999), st.sampled_from([0.0, np.nan, np.inf, -1e10]))
def test_numpy_gives_what_the_compiled_program_does(name, seed, odd):
    x = np.random.default_rng(seed).normal(size=(4, 5)).astype("f")
    x.flat[seed % 20] = odd
    script = script_of(jax.make_jaxpr(FUNCTIONS[name])(x))
    assert script.work < MOST_WORK
    with np.errstate(all="ignore"):
        found = script.run(x)
    for ours, theirs in zip(found, jax.tree.leaves(jax.jit(FUNCTIONS[name])(x)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(1.0 * ours, 1.0 * np.asarray(theirs), 1e-4, 1e-5)


def test_a_fit_compiles_its_steps_but_not_its_start_or_its_verdict(key, x, compilations):
    with compilations() as seen:
        jaxae.pretrain(key, x, 27, solver=jaxae.Adam(steps=50))
    names = {event["fun_name"].removeprefix("jit(").rstrip(")") for event in seen}
    assert "_run_block" in names
    assert not names & {"layer", "_start", "_finished"}


def test_what_numpy_cannot_run_is_compiled_and_keeps_its_effects():
    heard, x = [], np.arange(3.0, dtype="f")

    def noisy(x):
        jax.debug.callback(heard.append, x.sum())
        return x

    set_up()(noisy)(x)
    jax.effects_barrier()
    assert heard == [3]
    assert set_up()(jax.scipy.special.gammaln)(x + 1)[2] == pytest.approx(np.log(2))


def test_results_stay_on_the_inputs_device_and_share_no_memory():
    same, x = set_up()(lambda x: x), np.zeros(4096, "f")
    result = same(x)
    x += 1
    assert not result.any()
    assert same(jax.device_put(x, device := jax.devices("cpu")[1])).devices() == {device}
