"""The engine: requests in, replies out. What is public here is exported by `samesay` itself."""
