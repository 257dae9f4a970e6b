"""The model over whole sequences, with no cache and with derivatives. Its values are the sampler's, bit for bit."""
