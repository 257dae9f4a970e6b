"""Structured output: which tokens may come next, and whether each belongs to reasoning, answer or tool calls."""
