"""Formats that a model is read from and written to."""
