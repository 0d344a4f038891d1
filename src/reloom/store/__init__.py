"""Run folders, checkpoints and bundles."""
