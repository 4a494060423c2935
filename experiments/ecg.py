"""Denoises an ECG with 0.2 mV of added noise, beside classical filters.

DATA is an .npz whose `ecg` is five minutes at 360 Hz, in the units of MIT-BIH record 208. The
model trains on the first four minutes. The filters are tuned on the test minute itself.
"""

import time

import jax
import numpy as np
from common import arguments
from matplotlib.figure import Figure
from scipy import signal

import jaxae

args = arguments(__doc__, data="ecg.npz")
if args.quick:
    ecg = np.sin(np.arange(5000) / 90) ** 63
else:
    ecg = (np.load(args.data)["ecg"].astype(float) - 1024) / 200
train, clean = np.split(ecg, [len(ecg) * 4 // 5])
noisy = clean + np.random.default_rng(0).normal(0, 0.2, len(clean))


def gain(estimate):
    return 10 * np.log10(np.mean((noisy - clean) ** 2) / np.mean((estimate - clean) ** 2))


start, key = time.perf_counter(), jax.random.key(0)
# Moving the baseline teaches the model that it wanders.
frames = np.concatenate([jaxae.windows(train + shift, 128, 3) for shift in (-0.5, 0, 0.5)])
model = jaxae.init(key, frames, (256, 256), activation="relu", output="linear")
solver = jaxae.Adam(steps=100 if args.quick else 4000, batch_size=256)
model, _ = jaxae.fit(key, model, frames, jaxae.Objective(0.2, "gaussian"), solver)
estimates = {"jaxae": np.asarray(jaxae.reconstruct_signal(model, noisy))}
print(f"trained and ran in {time.perf_counter() - start:.1f} s")

if not args.quick:
    recorded = train + np.random.default_rng(1).normal(0, 0.2, len(train))
    model, _ = jaxae.fit_signal(key, recorded)
    estimates["fit_signal, never shown a clean trace"] = jaxae.reconstruct_signal(model, noisy)

lowpass = (signal.butter(n, hz, fs=360, output="sos") for n in range(1, 7) for hz in range(5, 80))
estimates["Butterworth"] = max((signal.sosfiltfilt(sos, noisy) for sos in lowpass), key=gain)
smoothed = (signal.savgol_filter(noisy, w, n) for w in range(7, 61, 2) for n in range(1, 7))
estimates["Savitzky–Golay"] = max(smoothed, key=gain)

figure = Figure(figsize=(10, 7), layout="constrained")
panels = figure.subplots(len(estimates) + 1, sharex=True, sharey=True)
for axes, (name, estimate) in zip(panels, ({"noisy": noisy} | estimates).items(), strict=True):
    print(title := f"{name}: test noise down {gain(estimate):.1f} dB")
    axes.plot(np.arange(900) / 360, np.c_[clean, estimate][:900], linewidth=0.8)
    axes.set(title=title, ylabel="mV")
panels[-1].set_xlabel("seconds (blue: the clean trace)")
figure.savefig(args.out / "ecg.png", dpi=70)
