"""Reads other programs' models, and holds the tables that map them to Reloom's and back."""
