"""Checks and times a chip on random weights, for `samesay check --speed`. Start at `sections.py`."""
