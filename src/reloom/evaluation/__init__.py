"""Scores of a model: its loss, and its answers."""
