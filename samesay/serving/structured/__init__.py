"""Schemas, tool calls and thinking: which tokens may come next, and which part of the reply each belongs to."""
