"""Quantising with calibration text: writing the text, and solving each matrix on it."""
