"""A spreadsheet's numbers and dates as text. A cell stores 0.15 where its author typed, and sees, 15%."""

import datetime
import decimal
import re

_LITERAL = r"""(?:"[^"]*"|\\.|[_*].|\[[^]]*\]|[^0#?.,"\\_*\[@/A-Za-z])*"""
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})([#,]*[0,]*0|[#,]*#)(?:\.(0*)(#*))?({_LITERAL})")
_LITERAL_PART = re.compile(r'"([^"]*)"|\\(.)|[_*].|\[\$([^]-]*)[^]]*\]|\[[^]]*\]')
_SHOWN_DIGITS = 15


def iso_form(value: datetime.date | datetime.time | datetime.timedelta, form: str) -> str:
    """How a sheet shows a date depends on the computer that opens it."""
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and "h" not in form.lower():
        return str(value.date())
    return str(value) if "ss" in form.lower() else str(value).removesuffix(":00")


def as_shown(value: float, form: str) -> str | None:
    """With its percent sign, currency, leading zeros and decimals. None if its format is of another kind."""
    exact = decimal.Decimal(value if isinstance(value, int) else f"{value:.{_SHOWN_DIGITS}g}")
    sections = form.split(";")
    has_own_sign = value < 0 and len(sections) > 1
    match = _NUMBER_FORMAT.fullmatch(sections[has_own_sign])
    if not match or re.search(r"\[[<>=]", form):
        return f"{exact:f}" if form.lower() in ("general", "@", "") else None
    before, whole, decimals, optional, after = match.groups("")
    is_percentage = "%" in _LITERAL_PART.sub("", before + after)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        digits = f"{abs(exact) * (100 if is_percentage else 1):{',' * (',' in whole)}.{len(decimals + optional)}f}"
    integer, _, fraction = digits.partition(".")
    fraction = fraction.rstrip("0").ljust(len(decimals), "0")
    before, after = (_LITERAL_PART.sub(r"\1\2\3", part) for part in (before, after))
    sign = "-" * (value < 0 and not has_own_sign)
    return f"{sign}{before}{integer.zfill(whole.count('0'))}{'.' * bool(fraction)}{fraction}{after}".strip()
