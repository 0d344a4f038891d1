"""Moved to `reloom.data.templates`."""

from reloom.data.templates import Template, plain_template, template_from_json

__all__ = ["Template", "plain_template", "template_from_json"]
