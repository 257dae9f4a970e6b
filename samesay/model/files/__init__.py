"""Checked reads of the files of a model or an adapter, wherever they are kept."""
