"""A server: one frontend, and the transports that translate for it."""
