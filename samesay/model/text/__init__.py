"""Tokenizers, chat templates and the formats of tool calls."""
