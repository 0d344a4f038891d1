"""Sampling, cached decoding and text streaming."""
