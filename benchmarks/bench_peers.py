"""The peers' side of run.py: PyTorch, SciPy, scikit-learn and PyOD."""

import itertools
import time

import bench_tools as tools
import numpy as np
import torch
from bench_tools import timed, typical
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def tensor(array):
    return torch.from_numpy(array).to(DEVICE)


def finished(value):
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return value


def start(features, hidden):
    limit = (6 / (features + hidden + 1)) ** 0.5
    w, v = (limit * (2 * torch.rand(size) - 1) for size in ((features, hidden), (hidden, features)))
    return [
        p.to(DEVICE).requires_grad_() for p in (w, torch.zeros(hidden), v, torch.zeros(features))
    ]


def dense(x, w, b):
    return torch.sigmoid(torch.addmm(b, x, w))


def sparse_loss(params, x, decay=3e-3, centre=None):
    w, b, v, c = params
    h = dense(x if centre is None else x - centre, w, b).float()
    mean = h.mean(0)
    kl = (0.1 * torch.log(0.1 / mean) + 0.9 * torch.log(0.9 / (1 - mean))).sum()
    error = functional.mse_loss(dense(h, v, c), x, reduction="sum") / (2 * len(x))
    return error + 3 * kl + decay / 2 * (w.square().sum() + v.square().sum())


def denoising_loss(params, x):
    w, b, _, c = params
    logits = torch.addmm(c, dense(x * (torch.rand_like(x) >= 0.3), w, b), w.T)
    return functional.binary_cross_entropy_with_logits(logits, x, reduction="sum") / len(x)


def lbfgs(params, loss, iterations):
    """Returns the (seconds, loss) of each evaluation."""
    optimizer = torch.optim.LBFGS(params, max_iter=iterations, line_search_fn="strong_wolfe")
    curve, begin = [], time.perf_counter()

    def closure():
        optimizer.zero_grad()
        (value := loss()).backward()
        curve.append((time.perf_counter() - begin, value.item()))
        return value

    optimizer.step(closure)
    return curve


def textbook(data):
    x, y, scale = tensor(data.x), tensor(data.y).long(), 10 if data.quick else 1
    torch.optim.SGD(start(1, 1))  # the first optimizer imports more of PyTorch
    begin, first, second = time.perf_counter(), start(x.shape[1], 200), start(200, 200)
    curve = lbfgs(first, lambda: sparse_loss(first, x), 400 // scale)
    low = dense(x, *first[:2]).detach()
    lbfgs(second, lambda: sparse_loss(second, low), 400 // scale)
    top = dense(low, *second[:2]).detach()
    head = (0.005 * torch.randn(200, int(y.max()) + 1, device=DEVICE)).requires_grad_()

    def encode(x):
        return dense(dense(x, *first[:2]), *second[:2])

    def loss(h):
        return functional.cross_entropy(h @ head, y) + 1.5e-3 * head.square().sum()

    lbfgs([head], lambda: loss(top), 100 // scale)
    lbfgs([*first[:2], *second[:2], head], lambda: loss(encode(x)), 100 // scale)
    seconds = time.perf_counter() - begin
    accuracy = ((encode(tensor(data.x_test)) @ head).argmax(1).cpu().numpy() == data.y_test).mean()
    layer_1 = {"layer_1_s": curve[-1][0], "objective": min(v for _, v in curve), "curve": curve}
    return {"seconds": seconds, "test_accuracy": accuracy} | layer_1


def scipy_lbfgs(data):
    """Layer 1 as the tutorial's ports train it, but with float32 products, which are faster."""
    from scipy.optimize import minimize

    x, m = data.x, len(data.x)
    first = [p.detach().cpu().numpy() for p in start(x.shape[1], 200)]
    cuts = np.cumsum([p.size for p in first])[:-1]

    def sigmoid(a):
        return np.reciprocal(1 + np.exp(np.negative(a, out=a), out=a), out=a)

    def value_and_gradient(flat):
        parts = zip(np.split(flat.astype("f"), cuts), first, strict=True)
        w, b, v, c = (part.reshape(like.shape) for part, like in parts)
        h = sigmoid(x @ w + b)
        z, mean = sigmoid(h @ v + c), h.mean(0, dtype=float)
        dz = z - x
        value = np.einsum("ij,ij->i", dz, dz).sum(dtype=float) / (2 * m)
        value += 3 * (0.1 * np.log(0.1 / mean) + 0.9 * np.log(0.9 / (1 - mean))).sum()
        value += 1.5e-3 * ((w**2).sum() + (v**2).sum())
        dz *= z
        dz *= np.subtract(1, z, out=z)
        dh = (dz @ v.T + (2.7 / (1 - mean) - 0.3 / mean).astype("f")) * h * (1 - h)
        gradients = x.T @ dh / m + 3e-3 * w, dh.mean(0), h.T @ dz / m + 3e-3 * v, dz.mean(0)
        return value, np.concatenate([g.ravel() for g in gradients]).astype(float)

    flat = np.concatenate([p.ravel() for p in first])
    options = {"maxiter": 40 if data.quick else 400, "maxcor": 20}
    result, seconds = timed(
        lambda: minimize(value_and_gradient, flat, jac=True, method="L-BFGS-B", options=options)
    )
    return {"seconds": seconds, "iterations": result.nit, "objective": result.fun}


def adam_steps(params, loss, x, batches):
    optimizer = torch.optim.Adam(params, 0.01, fused=True)
    for index in batches:
        optimizer.zero_grad()
        loss(params, x.index_select(0, index)).backward()
        optimizer.step()
    return finished(params)


def one_cycle(params, loss, rows, epochs, rate):
    """Fused Adam in batches of 256; `loss` takes their indices."""
    steps = int(epochs * rows) // 256
    order = torch.cat([torch.randperm(rows, device=DEVICE) for _ in range(int(epochs) + 1)])
    optimizer = torch.optim.Adam(params, rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.1)
    for index in order[: 256 * steps].view(steps, 256):
        optimizer.zero_grad()
        loss(index).backward()
        optimizer.step()
        schedule.step()


def adam_recipe(data, centred, length, seed):
    """The recipe as one would write it today. Its rates were chosen on 10,000 training rows.

    Its biases start at their targets, and if `centred` each layer subtracts its inputs' mean.
    """
    torch.manual_seed(seed)
    torch.optim.SGD(start(1, 1))  # the first optimizer imports more of PyTorch
    x, y, begin = tensor(data.x), tensor(data.y).long(), time.perf_counter()

    def pretrained(x):
        params, centre = start(x.shape[1], 200), x.mean(0) if centred else None
        params[1].data.fill_(np.log(0.1 / 0.9))
        params[3].data.copy_(torch.logit(x.mean(0), 1e-3))

        def encoder(x):
            return dense(x - centre if centred else x, *params[:2])

        def loss(index):
            return sparse_loss(params, x.index_select(0, index), centre=centre)

        one_cycle(params, loss, len(x), 3 * length, 0.03)
        with torch.no_grad():
            return encoder, params[:2], encoder(x)

    first, lower, codes = pretrained(x)
    second, upper, codes = pretrained(codes)
    head = torch.nn.Linear(200, int(y.max()) + 1, device=DEVICE)

    def frozen_loss(index):
        return functional.cross_entropy(head(codes.index_select(0, index)), y[index])

    def loss(index):
        scores = head(second(first(x.index_select(0, index))))
        return functional.cross_entropy(scores, y[index], label_smoothing=0.1)

    one_cycle([*head.parameters()], frozen_loss, len(x), 1, 0.1)
    one_cycle([*lower, *upper, *head.parameters()], loss, len(x), 5 * length, 0.01)
    seconds = finished(time.perf_counter)() - begin
    guesses = head(second(first(tensor(data.x_test)))).argmax(1).cpu().numpy()
    return {"seconds": seconds, "test_accuracy": (guesses == data.y_test).mean()}


def epoch(data, denoising, hidden):
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")  # as in JAX
    x, loss = tensor(data.x), denoising_loss if denoising else sparse_loss

    def run(loss):
        order = torch.randperm(len(x), device=DEVICE)
        return adam_steps(
            start(x.shape[1], hidden), loss, x, order[: len(order) // 512 * 512].view(-1, 512)
        )

    ways = {"float32_s": loss}
    if DEVICE == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported():  # or it is 20x slower
        ways["autocast_s"] = torch.autocast(DEVICE, torch.bfloat16)(loss)
    if not data.quick:
        ways |= {f"compiled_{name}": torch.compile(way) for name, way in ways.items()}
    return {name: typical(lambda way=way: run(way), 3) for name, way in ways.items()}


@torch.inference_mode()
def inference(data):
    nn = torch.nn
    encoder = nn.Sequential(
        nn.Linear(data.x.shape[1], 200), nn.Sigmoid(), nn.Linear(200, 200), nn.Sigmoid()
    )
    encoder, head = encoder.to(DEVICE), nn.Linear(200, 10, device=DEVICE)
    functions = {
        "encode": lambda x: finished(encoder(x)),
        "predict": lambda x: finished(head(encoder(x)).argmax(1)),
    }
    return tools.inference_times(functions, data, tensor)


def sweep(data):
    x = tensor(tools.small_rows(data))
    decays = [decay for decay, _ in itertools.product(*tools.SWEEP.values())]
    batches = torch.randint(len(x), (20 if data.quick else 1000, 128), device=DEVICE)
    adam_steps(start(64, 25), sparse_loss, x, batches[:2])

    def together():
        models = zip(*(start(64, 25) for _ in decays), strict=True)
        params = [torch.stack(parts).detach().requires_grad_() for parts in models]
        losses, each = (
            torch.func.vmap(sparse_loss, (0, None, 0)),
            torch.tensor(decays, device=DEVICE),
        )
        adam_steps(params, lambda p, x: losses(p, x, each).sum(), x, batches)

    return {"seconds": timed(together)[1]}


def classifier(data):
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    model = make_pipeline(StandardScaler(), MLPClassifier(random_state=0))
    _, seconds = timed(lambda: model.fit(data.x, data.y))
    return {"fit_s": seconds, "test_accuracy": model.score(data.x_test, data.y_test)}


def detector(data):
    from pyod.models.auto_encoder import AutoEncoder

    x = tools.low_rank(22_793, 9)
    return {"fit_s": timed(lambda: AutoEncoder(verbose=0).fit(x[:500] if data.quick else x))[1]}


tools.main(globals())
