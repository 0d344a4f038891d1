"""Moved to `formats`."""
