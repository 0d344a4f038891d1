"""The ways of putting a conversation before a model. `data/template.py` is the way in."""
