"""What worker processes do with a JSON Schema: read it, relax it for the grammar, and validate against it."""
