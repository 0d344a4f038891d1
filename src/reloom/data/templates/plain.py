"""The framing of pairs and text, which shows no roles."""

from reloom.data.templates.base import Template


class PlainTemplate(Template):
    FORMAT = "plain"
