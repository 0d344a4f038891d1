"""Exporters and importers, one file a format."""
