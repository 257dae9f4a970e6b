"""Models in the files that transformers opens. docs/export.md describes them."""
