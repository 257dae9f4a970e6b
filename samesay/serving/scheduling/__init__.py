"""Which tokens each step computes, and in which pages. Host code: it imports no JAX."""
