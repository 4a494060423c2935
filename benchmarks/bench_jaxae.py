"""Our side of run.py."""

import itertools
import os
import resource
import time

import bench_tools as tools
import jax
import numpy as np
from bench_tools import extra_megabytes, megabytes, typical

import jaxae
from jaxae import Adam, Objective

KEY = jax.random.key(0)
SPARSE = Objective(sparsity=0.1, sparsity_weight=3.0, weight_decay=3e-3)


def timed(fn):
    return tools.timed(lambda: jax.block_until_ready(fn()))


def layer(data, lbfgs_steps=None, warm=True):
    solver = jaxae.LBFGS(lbfgs_steps) if lbfgs_steps else Adam()

    def run():
        return jaxae.pretrain(KEY, data.x, 200, SPARSE, solver)

    (stack, _), cold = timed(run)
    result = {"cold_s": cold}
    result |= {"warm_s": timed(run)[1]} if warm else {}
    return result | {"objective": jaxae.loss(KEY, stack, data.x, SPARSE)}


def curve(data, lbfgs_steps=None):
    """The objective over all rows against the clock, in a cold run."""
    reports, start = [], time.perf_counter()

    def note(report):
        reports.append((time.perf_counter() - start, report))

    def objective(report):  # L-BFGS has just found it; Adam's models are scored afterwards
        return (
            report.metrics["loss"] if lbfgs_steps else jaxae.loss(KEY, report.model, data.x, SPARSE)
        )

    solver = jaxae.LBFGS(lbfgs_steps) if lbfgs_steps else Adam()
    jaxae.pretrain(KEY, data.x, 200, SPARSE, solver, callback=note)
    return {"curve": [(seconds, objective(report)) for seconds, report in reports]}


def recipe(data, reference=True, seed=0):
    dataset = jaxae.datasets.Dataset(data.x, data.y, data.x_test, data.y_test, data.x.shape[1:])
    cold, warm = (jaxae.recipes.train(jax.random.key(seed), dataset) for _ in range(2))
    result = {
        "cold_s": cold.metrics["seconds"],
        "warm_s": warm.metrics["seconds"],
        "test_accuracy": cold.metrics["test_accuracy"],
        "layer_2_objective": cold.metrics["layer_losses"][1],
    }
    if not reference:
        return result
    codes, objective = jaxae.encode(cold.stack[0], data.x), jaxae.recipes.sparse(dataset).objective
    best, _ = jaxae.pretrain(KEY, codes, 200, objective, jaxae.LBFGS(200))
    return result | {
        "layer_2_by_lbfgs": jaxae.loss(KEY, best, codes, objective),
    }


def epoch(data, denoising, hidden=200, epochs=3):
    """From a whole call, checks and set-up included."""
    objective = Objective(0.3, error="cross_entropy") if denoising else SPARSE
    model, x = jaxae.init(KEY, data.x, hidden, tied=denoising), jax.device_put(data.x)

    def run():
        return jax.block_until_ready(jaxae.fit(KEY, model, x, objective, Adam(epochs, 512)))

    cold, warm = timed(run)[1] / epochs, typical(run, 3) / epochs
    size = 500 if data.quick else 4096
    square, product = jax.random.normal(KEY, (size, size)), jax.jit(jax.numpy.matmul)
    limit = 2 * size**3 / typical(lambda: product(square, square).block_until_ready())
    useful = 10 * data.x.size * hidden / warm  # two products forwards and three backwards
    speeds = {"GFLOP_s": useful / 1e9, "share_of_large_product": useful / limit}
    return {"cold_s": cold, "warm_s": warm} | speeds


def classifier_of(x, y):
    return jaxae.fit_head(KEY, jaxae.init(KEY, x, (200, 200)), x, y, Adam(steps=1))[0]


def inference(data):
    model = classifier_of(data.x, data.y)
    functions = {
        "encode": lambda x: jaxae.encode(model, x).block_until_ready(),
        "predict": lambda x: jaxae.predict(model, x).block_until_ready(),
    }
    on_cpu = jax.default_backend() == "cpu"
    result = tools.inference_times(functions, data, np.asarray if on_cpu else jax.device_put)
    _, seconds = timed(lambda: [jaxae.predict(model, data.x[:n]) for n in range(1, 1001)])
    return result | {"each_row_count_to_1000_s": seconds}


def memory(data, copies):
    def stages(x, y):
        model, solver = classifier_of(data.x, data.y), Adam(epochs=2)
        return {
            "fit": lambda: jaxae.pretrain(KEY, x, 200, SPARSE, solver),
            "lbfgs": lambda: jaxae.pretrain(KEY, x, 200, SPARSE, jaxae.LBFGS(2)),
            "pretrain": lambda: jaxae.pretrain(KEY, x, (200, 200), SPARSE, solver),
            "finetune": lambda: jaxae.finetune(KEY, model, x, y, solver),
            "predict": lambda: jaxae.predict(model, x),
        }

    for stage in stages(data.x[:20_000], data.y[:20_000]).values():
        stage()  # the runtime and its programs are not what is measured
    x, y = np.tile(data.x, (copies, 1)), np.tile(data.y, copies)
    result = {"data_MB": x.nbytes / 2**20, "codes_MB": len(x) * 200 * 4 / 2**20}
    for name, stage in stages(x, y).items():
        (_, result[f"{name}_s"]), result[f"{name}_MB"] = extra_megabytes(lambda s=stage: timed(s))
    return result


def dictionary_memory(data, arrays):
    """Of a generator of [16, 128, 768] arrays."""
    x = tools.low_rank(8 * 2048, 64 if data.quick else 768).reshape(8, 16, 128, -1)

    def stream():
        return (x[i % len(x)].copy() for i in range(arrays))

    def stages():
        solver = Adam(steps=8 * arrays, batch_size=256)
        model, _ = jaxae.fit_dictionary(KEY, stream(), 4 * x.shape[-1], k=32, solver=solver)
        return jaxae.dictionary_metrics(model, stream()), jaxae.top_examples(model, stream())

    return {"tokens": 2048 * arrays, "seconds": timed(stages)[1]}


def many_fits(data):
    def fits(count):
        for i in range(count):
            jaxae.pretrain(KEY, data.x[: 300 + i], 16, Objective(i / 1000), Adam(steps=20))
        return megabytes("VmRSS")

    return {"MB_after_20_fits": fits(20), "MB_after_200_more": fits(200)}


def streaming(data, mapped):
    """One epoch of rows sorted by class; if `mapped`, from a cold disk and under a memory cap."""
    copies, path = 2 if data.quick else 20, data.folder / "large"
    with path.open("wb") as file:
        for label in np.unique(data.y):
            file.write(np.tile(data.x[data.y == label], (copies, 1)).data)
        os.fsync(file.fileno())
    x = np.memmap(path, "f", "r", shape=(copies * len(data.x), data.x.shape[1]))
    x, model = x if mapped else np.array(x), classifier_of(data.x, data.y)
    start = jaxae.init(KEY, data.x, 200)
    jaxae.fit(KEY, start, data.x, SPARSE, Adam(1))
    result = {"data_MB": x.nbytes / 2**20}
    if mapped:
        result["cap_MB"] = megabytes("VmData") + 512
        resource.setrlimit(resource.RLIMIT_DATA, (int(result["cap_MB"] * 2**20),) * 2)

    def from_disk(run):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return timed(run)

    times = [from_disk(lambda: jaxae.predict(model, x))[1] for _ in range(3)]
    (last, _), result["fit_s"] = from_disk(lambda: jaxae.fit(KEY, start, x, SPARSE, Adam(1)))
    objective = jaxae.loss(KEY, last, data.x, SPARSE)
    return result | {"predict_s": np.median(times), "objective": objective}


def open_core(data):
    """Five warm epochs of layer 1, by each way of giving the rows or the loss."""
    model, solver = jaxae.init(KEY, data.x, 200), Adam(batch_size=512, steps=5 * len(data.x) // 512)
    shards = [data.folder / f"shard-{label}.npy" for label in np.unique(data.y)]
    for label, path in zip(np.unique(data.y), shards, strict=True):
        np.save(path, data.x[data.y == label])

    def generator(pause=0.0):
        for start in itertools.cycle(range(0, len(data.x), 1000)):
            time.sleep(pause)
            yield data.x[start : start + 1000]

    def fit(x, objective=SPARSE, **options):
        return jaxae.fit(KEY, model, x, objective, solver, **options)[0]

    def own_loss(model, batch, pooled):
        return SPARSE(model, batch, pooled)

    def own_loop():
        state = jaxae.init_state(KEY, model, data.x, SPARSE, solver)
        for index in np.random.default_rng(0).integers(len(data.x), size=(solver.steps, 512)):
            state, _ = jaxae.step(state, data.x[index])
        return state.model

    ways = {
        "array": lambda: fit(data.x),
        "generator": lambda: fit(generator()),
        "slow_generator": lambda: fit(generator(0.006)),
        "shards_by_class": lambda: fit(shards),
        "weights": lambda: fit(data.x, sample_weight=np.ones(len(data.x))),
        "own_loss": lambda: fit(data.x, own_loss),
        "own_loop": own_loop,
    }
    result = {"slow_generator_sleeps_s": 0.006 * solver.steps * 512 / 1000}
    for name, way in ways.items():
        trained, result[f"{name}_MB"] = way(), extra_megabytes(way)[1]
        result[f"{name}_s"] = np.median([timed(way)[1] for _ in range(3)])
        result[f"{name}_objective"] = jaxae.loss(KEY, trained, data.x, SPARSE)
    return result


def sweep(data, loop=False):
    """64 models of 64-25-64, for 1,000 steps of 128 rows."""
    x, (decays, seeds) = tools.small_rows(data), tools.SWEEP.values()
    solver = Adam(batch_size=128, steps=20 if data.quick else 1000)

    def train(key, x, weight_decay):
        return jaxae.pretrain(key, x, 25, SPARSE.replace(weight_decay=weight_decay), solver)

    def run():
        if loop:
            return [train(jax.random.key(s), x, d) for d, s in itertools.product(decays, seeds)]
        return jaxae.sweep(train, {"weight_decay": decays}, x, seeds=seeds).outputs

    return {"cold_s": timed(run)[1], "warm_s": timed(run)[1]}


def wide(data, shape):
    """Cold and warm seconds of the public functions, on a shape that nothing was tuned to."""
    x, result = tools.low_rank(*shape), {}
    y, path = (x[:, 0] > 0).astype(int), data.folder / "model"

    def clock(name, fn, *args, **options):
        for start in ("cold", "warm"):
            value, seconds = timed(lambda: jax.block_until_ready(fn(*args, **options)))
            result[f"{name}_{start}"] = round(seconds, 2)
        return value

    units = {"activation": "relu", "output": "linear"}
    start = clock("init", jaxae.init, KEY, x, 32, **units)
    for noise in ("gaussian", "missing"):
        model, _ = clock(f"fit_{noise}", jaxae.fit, KEY, start, x, Objective(0.2, noise))
    clock("fit_lbfgs_20", jaxae.fit, KEY, start, x, solver=jaxae.LBFGS(20))
    state = clock("init_state", jaxae.init_state, KEY, start, x)
    clock("step", jaxae.step, state, x[:128])
    stack, _ = clock("pretrain_tied_deep", jaxae.pretrain, KEY, x, (32, 16, 8), tied=True, **units)
    head, _ = clock("fit_head", jaxae.fit_head, KEY, stack, x, y)
    clock("choose_radius", jaxae.choose_radius, KEY, head, x, y)
    head, _ = clock("finetune", jaxae.finetune, KEY, head, x, y)
    clock("fit_layers", jaxae.fit_layers, KEY, x.reshape(2, -1, x.shape[1]), 32)
    gappy = np.asarray(clock("corrupt", jaxae.corrupt, KEY, x, 0.2, "missing"))
    clock("restore", jaxae.restore, model, gappy)
    clock("decode", jaxae.decode, stack, clock("encode", jaxae.encode, stack, x))
    clock("loss", jaxae.loss, KEY, stack, x)
    clock("predict", jaxae.predict, head, x)
    clock("map_layers", jaxae.map_layers, jaxae.layer_statistics, stack, x)
    clock("to_nnx", jaxae.nnx.to_nnx, stack)

    detector, _ = clock("fit_detector", jaxae.fit_detector, KEY, x)
    clock("anomaly_score", jaxae.anomaly_score, detector, x)
    clock("expected_values", jaxae.expected_values, detector, x[:100])
    clock("save_and_load", lambda: (jaxae.save(path, detector), jaxae.load(path)))

    dictionary, _ = clock("fit_dictionary", jaxae.fit_dictionary, KEY, x, 128, k=4)
    for use in (jaxae.encode_sparse, jaxae.dictionary_metrics, jaxae.top_examples):
        clock(use.__name__, use, dictionary, x)

    signal = x[:, :3].cumsum(0) + gappy[:, :3]
    learnt, _ = clock("fit_signal", jaxae.fit_signal, KEY, signal)
    for use in (jaxae.restore_signal, jaxae.reconstruct_signal, jaxae.anomaly_score):
        clock(f"signal_{use.__name__}", use, learnt, signal)

    edge = jaxae.sklearn
    clock("transformer", edge.AutoencoderTransformer(random_state=0).fit_transform, x)
    clock("imputer", edge.AutoencoderImputer(random_state=0).fit_transform, gappy)
    clock("classifier", lambda: edge.AutoencoderClassifier(random_state=0).fit(x, y).predict(x))
    regressor = edge.AutoencoderRegressor(random_state=0)
    clock("regressor", lambda: regressor.fit(x, x[:, 0] * x[:, 1]).predict(x))
    return result


def classifier(data):
    estimator = jaxae.sklearn.AutoencoderClassifier(random_state=0)
    _, seconds = timed(lambda: estimator.fit(data.x, data.y))
    return {"fit_s": seconds, "test_accuracy": estimator.score(data.x_test, data.y_test)}


def detector(data):
    """On a table the size of the shuttle set's training half."""
    estimator, x = jaxae.sklearn.AutoencoderDetector(random_state=0), tools.low_rank(22_793, 9)
    return {"fit_s": timed(lambda: estimator.fit(x[:500] if data.quick else x))[1]}


tools.main(globals())
