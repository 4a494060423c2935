"""Anomaly detection: a row is odd when denoising autoencoders move it in an unusual way."""
