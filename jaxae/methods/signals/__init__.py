"""Signals, [time] or [time, channels]: filling, denoising and scoring them."""
