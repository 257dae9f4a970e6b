"""Tool calls in any format: the grammar that holds them to their schemas, and their reader."""
