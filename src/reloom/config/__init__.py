"""Reading gin files, and the settings they bind."""
