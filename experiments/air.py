"""Fills gaps in hourly pollution and weather, and finds planted faults.

DATA is the CSV of Beijing PM2.5 (Liang et al., 2015). The model trains on the first four years,
with their own gaps, and is tested on the fifth.
Our defaults were chosen on the first four, and on an ECG.
"""

import numpy as np
import pandas as pd
from common import arguments, over_seeds

import jaxae

args = arguments(__doc__, data="beijing.csv.gz")
CHANNELS = ["pm2.5", "DEWP", "TEMP", "PRES", "Iws"]
if args.quick:
    air = np.sin(np.arange(3000)[:, None] / np.arange(3, 8))
else:
    air = pd.read_csv(args.data)[CHANNELS].to_numpy()
train, test = np.split(air, [len(air) * 4 // 5])
spread, time = np.nanstd(train, 0), np.arange(len(test))[:, None]


def gap_errors(model, hours):
    """Our RMSE and a line's, for each channel. Each sample is hidden once."""
    squares = np.zeros((2, len(CHANNELS)))
    for turn in range(12):
        gaps = (time // hours + 2 * np.arange(len(CHANNELS))) % 12 == turn
        gappy = np.where(gaps, np.nan, test)
        line = pd.DataFrame(gappy).interpolate(limit_direction="both").to_numpy()
        squares += np.nanmean((np.array([jaxae.restore_signal(model, gappy), line]) - test) ** 2, 1)
    return np.sqrt(squares) / spread


def caught(model, threshold):
    """The shares of 3-deviation spikes, and of sensors stuck for a day, that pass the threshold."""
    found = []
    for channel, size in enumerate(spread):
        faulty, places = test.copy(), np.arange(50, len(test) - 150, 200)
        places = places[~np.isnan(test[places, channel] + test[places + 100, channel])]
        faulty[places, channel] += 3 * size
        faulty[places[:, None] + np.arange(100, 124), channel] = test[places + 100, channel, None]
        alarms = np.asarray(jaxae.anomaly_score(model, faulty)) > threshold
        found.append([alarms[places].mean(), alarms[places + 112].mean()])
    return dict(zip(("spikes caught", "stuck sensors caught"), np.mean(found, 0), strict=True))


def run(key):
    model, _ = jaxae.fit_signal(key, train, solver=jaxae.Adam(steps=50 if args.quick else None))
    found = {}
    for hours in (1, 6, 12):
        ours, line = gap_errors(model, hours)
        found[f"{hours} h, a line's mean RMSE"] = line.mean()
        found[f"{hours} h, ours over the line's"] = ours.mean() / line.mean()
        found |= {f"{hours} h, {n}": ratio for n, ratio in zip(CHANNELS, ours / line, strict=True)}
    threshold = jaxae.anomaly_threshold(jaxae.anomaly_score(model, train), 0.01)
    found["false alarms"] = (jaxae.anomaly_score(model, test) > threshold).mean()
    return found | caught(model, threshold)


over_seeds("test year", run, args.seeds)
