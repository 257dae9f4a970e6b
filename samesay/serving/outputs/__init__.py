"""From drawn tokens to text, chunks, replies and records."""
