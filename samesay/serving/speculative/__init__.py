"""Speculative decoding: drafters, and how many tokens to ask of them."""
