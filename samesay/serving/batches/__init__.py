"""Batch jobs: a file of prompts in, a file of replies out, and a crash costs only what was under way."""
