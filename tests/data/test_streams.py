import itertools
import threading
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import approx, assert_close, assert_equal, may_learn_nothing

import jaxae
from jaxae import LBFGS, Adam, Objective, Status
from jaxae.data import feeds, sources, streams
from jaxae.data.examples import Layout
from jaxae.data.protocols import Batching

SPARSE = Objective(sparsity_weight=1.0, weight_decay=1e-3)
SHORT = Adam(steps=100, batch_size=128)


class Loader:
    """As PyTorch's DataLoader: it has a length, can be read again, and gives lists."""

    def __init__(self, *columns, size=50):
        self.columns, self.starts = columns, range(0, len(columns[0]), size)

    def __len__(self):
        return len(self.starts)

    def __iter__(self):
        return ([c[i : i + self.starts.step] for c in self.columns] for i in self.starts)


def draws(x, count=None, seed=0):
    """Arrays of 128 random rows, all in one reused buffer."""
    rng, buffer = np.random.default_rng(seed), np.empty((128, x.shape[1]), "f")
    for _ in itertools.islice(itertools.count(), count):
        buffer[:] = x[rng.integers(len(x), size=128)]
        yield buffer


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(streams, "BUFFER_BYTES", 2**16)
    monkeypatch.setattr(feeds, "PIECE_BYTES", 2**11)


@pytest.fixture
def shards(tmp_path, digits):
    """One file for each class."""
    for digit in range(10):
        np.save(tmp_path / f"{digit}.npy", digits.x[digits.y == digit])
    return sorted(tmp_path.glob("*.npy"))


@settings(max_examples=20)
@given(st.lists(st.integers(0, 3000), min_size=1, max_size=9), st.sampled_from([None, 0, 50]))
def test_each_row_is_drawn_once_with_its_own_target_and_weight(lengths, buffer_rows):
    steps, numbers = sum(lengths) // 16 + 1, np.arange(sum(lengths) + 100.0) + 1
    items = ((part[:, None], -part, 2 * part) for part in np.split(numbers, np.cumsum(lengths)))
    reader = sources.opened(jaxae.Stream(items, buffer_rows)).reader(Layout(1, True, False))
    blocks = list(reader.blocks(np.uint32(0), Batching(steps, 5, 16), 0, 0))
    x, target, weight = (
        np.concatenate([np.ravel(getattr(b.examples, name)[: b.steps]) for b in blocks])
        for name in ("x", "target", "weight")
    )
    np.testing.assert_array_equal(x if buffer_rows == 0 else np.sort(x), numbers[: 16 * steps])
    np.testing.assert_array_equal((target, weight), (-x, 2 * x))
    assert buffer_rows == 0 or (np.diff(x) < 0).mean() > 0.2


@pytest.mark.usefixtures("small_buffers")
@pytest.mark.parametrize("kind", ["generator", "loader", "shards", "torch"])
def test_a_stream_trains_as_well_as_an_array(key, layer, digits, shards, kind):
    if kind == "torch":
        data = pytest.importorskip("torch.utils.data")
        stream = data.DataLoader(digits.x, batch_size=100, shuffle=True)
    else:
        stream = {"generator": draws(digits.x), "loader": Loader(digits.x), "shards": shards}[kind]
    solver = Adam(steps=1000, batch_size=128)
    ours, expected = (
        jaxae.loss(key, jaxae.fit(key, layer, rows, SPARSE, solver)[0], digits.x, SPARSE)
        for rows in (stream, digits.x)
    )
    assert float(ours) == approx(expected, 0.01)


def test_a_short_stream_under_default_settings_is_its_array(key, layer, x):
    expected = jaxae.fit(key, layer, x)
    for stream in (iter(np.array_split(x, 7)), np.array_split(x, 7), [x.reshape(7, 43, 64)]):
        assert_equal(jaxae.fit(key, layer, stream), expected)


@may_learn_nothing
@pytest.mark.usefixtures("small_buffers")
def test_lbfgs_and_the_loss_take_every_row_of_a_stream(key, layer, digits, shards):
    expected = jaxae.fit(key, layer, digits.x, SPARSE, LBFGS(5, precondition=False))
    for stream in (shards, Loader(digits.x)):
        assert_close(
            jaxae.fit(key, layer, stream, SPARSE, LBFGS(5, precondition=False)), expected, 1e-3
        )
        value = jaxae.loss(key, layer, stream, SPARSE)
        assert float(value) == approx(jaxae.loss(key, layer, digits.x, SPARSE), 1e-5)
    with pytest.raises(ValueError, match="read only once"):
        jaxae.fit(key, layer, draws(digits.x), solver=LBFGS())


def test_the_whole_pipeline_from_a_loader_of_pairs(key, digits):
    loader, solver = Loader(digits.x, digits.y), Adam(epochs=30)
    stack, histories = jaxae.pretrain(key, loader, (32, 32), solver=solver)
    model, _ = jaxae.fit_head(key, stack, loader, solver=solver)
    model, _ = jaxae.finetune(key, model, loader, solver=solver, validation=loader)
    assert histories[0].steps == np.ceil(30 * len(digits.x) / 128)
    assert (jaxae.predict(model, digits.x_test) == digits.y_test).mean() > 0.95
    with pytest.raises(ValueError, match="drop them"):
        jaxae.fit(key, stack, loader)


def test_streams_side_by_side_and_on_a_mesh(key, layer, x):
    mesh = jax.make_mesh((min(3, jax.device_count()),), ("rows",))
    pairs = ((part, 1 - part) for part in draws(x))
    apart = {"target": (1 - part for part in draws(x)), "mesh": mesh}
    expected = jaxae.fit(key, layer, pairs, solver=SHORT)
    assert_close(jaxae.fit(key, layer, draws(x), solver=SHORT, **apart), expected, 1e-3)


def broken(x):
    raise OSError("the disk went away")
    yield


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (lambda x: [], "it ended, but 100 steps of 128 rows need 7,040 more"),
        (lambda x: [x[:, 1:]], "array 45 of x has 63 features.* the first had 64"),
        (lambda x: [x * np.nan], "array 45 of x has NaN"),
        (broken, "the disk went away"),
    ],
    ids=["early", "width", "nan", "raises"],
)
def test_a_failed_stream_loses_no_progress(tmp_path, key, layer, x, ending, message):
    def run(stream):
        return jaxae.fit(key, layer, stream, SPARSE, SHORT, checkpoint=tmp_path)

    with pytest.raises(jaxae.StreamError, match=message) as caught:
        run(itertools.chain(draws(x, 45), ending(x)))
    partial, so_far = caught.value.model, caught.value.history
    assert (so_far.steps, so_far.status) == (45, Status.STREAM_FAILED)
    model, history = run(draws(x, 55, seed=1))  # just the rows that were wanting
    assert_equal(history.loss[:45], so_far.loss[:45])
    assert history.steps == 100
    losses = [jaxae.loss(key, m, x, SPARSE) for m in (model, partial, layer)]
    assert losses[0] < losses[1] < 0.5 * losses[2]
    with pytest.raises(ValueError, match="finished on a stream that began with other rows"):
        run(draws(1 - x))


@pytest.mark.usefixtures("small_buffers")
@pytest.mark.parametrize("kind", ["generator", "shards"])
def test_the_same_stream_resumes_bit_for_bit(monkeypatch, tmp_path, key, x, shards, kind):
    def interrupt(report):
        if (report.stage, report.step) == ("layer 2", 48):
            raise KeyboardInterrupt

    def run(**options):
        stream = draws(x) if kind == "generator" else shards
        return jaxae.pretrain(key, stream, (16, 16), solver=SHORT, **options)

    monkeypatch.setattr("jaxae.training.checkpoints.Checkpoint.is_due", lambda self: True)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "run", callback=interrupt)
    steps = []
    assert_equal(run(checkpoint=tmp_path / "run", callback=lambda r: steps.append(r.step)), run())
    assert steps[0] == 64


def test_lbfgs_keeps_its_progress_when_a_later_pass_fails(key, layer, x):
    class Failing:
        def __iter__(self):
            yield x if next(passes) < 12 else x[:, 1:]

    passes = itertools.count()
    with pytest.raises(jaxae.StreamError, match="63 features") as caught:
        jaxae.fit(key, layer, Failing(), SPARSE, LBFGS())
    assert caught.value.history.steps == 5  # two passes to open it, then two a step
    assert jaxae.loss(key, caught.value.model, x, SPARSE) < jaxae.loss(key, layer, x, SPARSE)


def test_a_stack_keeps_its_finished_layers_when_the_stream_ends(key, x):
    with pytest.raises(jaxae.StreamError) as caught:
        jaxae.pretrain(key, draws(x, 150), (16, 16), solver=SHORT)
    assert [history.steps for history in caught.value.history] == [100, 50]
    assert jaxae.encode(caught.value.model, x).shape == (301, 16)


def test_memory_stays_flat(key, layer, x):
    def peak(steps):
        tracemalloc.start()
        try:
            jaxae.fit(key, layer, jaxae.Stream(draws(x), 5000), solver=SHORT.replace(steps=steps))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)
    assert peak(3000) < peak(300) + 2**20  # the longer stream holds 84 MiB more


def test_the_next_rows_are_read_before_a_block_is_waited_for(key, layer, x):
    read, ahead = itertools.count(1), []
    count = [0]

    def counted():
        for part in draws(x):
            count[0] = next(read)
            assert threading.current_thread() is threading.main_thread()
            yield part

    stream = jaxae.Stream(counted(), buffer_rows=0)
    jaxae.fit(key, layer, stream, solver=SHORT, callback=lambda r: ahead.append(count[0] - r.step))
    assert ahead == [16, 16, 16, 16, 16, 4, 0]


@pytest.mark.parametrize(
    ("stream", "options", "message"),
    [
        (lambda x: iter([]), {}, "no rows left"),
        (iter, {}, "yields batches, not rows"),
        (lambda x: [x, x[:, 1:]], {}, r"x\[1\] has 63 features"),
        (lambda x: ["absent.npy"], {}, "cannot read absent.npy"),
        (lambda x: iter([{"x": x}]), {}, "must be an array, or a tuple"),
        (draws, {"solver": Adam(epochs=2)}, "give steps"),
        (draws, {"sample_weight": np.ones(301)}, "must be one too"),
        (lambda x: draws(255 * x), {}, "0 to 255"),
    ],
)
def test_bad_streams(key, layer, x, stream, options, message):
    with pytest.raises(ValueError, match=message):
        jaxae.fit(key, layer, stream(x), **options)


def test_a_stream_cannot_be_traced(key, layer, x):
    with pytest.raises(ValueError, match="stream cannot be read under jit"):
        jax.jit(lambda key: jaxae.fit(key, layer, draws(x), solver=SHORT))(key)


def test_sequences_of_any_length_and_a_start_that_weighs_nothing(key, x):
    def items():
        for length in itertools.cycle([100, 64, 7]):
            rows = np.resize(x, (4, length, 64))
            yield rows, None, np.full((4, length), next(count) > 30)

    count = itertools.count()
    assert jaxae.pretrain(key, items(), 16, solver=SHORT)[1][0].status == Status.FINISHED


def test_frames_with_other_columns_and_shuffled_passes_are_refused(key, layer, x):
    frame = pd.DataFrame(x)
    with pytest.raises(ValueError, match=r"x\[1\] has the columns \('63', '62'"):
        jaxae.fit(key, layer, [frame, frame.iloc[:, ::-1]])

    class Shuffling:
        def __iter__(self):
            yield rng.permutation(x)

    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="same order"):
        jaxae.fit(key, layer, Shuffling(), solver=LBFGS())
