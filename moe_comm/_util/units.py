"""Sizes, rates and times, read as people type them. What could mean two things is refused."""

import math
import re
import unicodedata

_QUANTITY = re.compile(r"\+?((?:\d[\d_,' ]*)?\.?\d+\.?(?:[eE][-+]?\d+)?)\s*(\D*)", re.ASCII)
_AMOUNT = re.compile(r"(?P<prefix>[kmgtp]i?|kilo|mega|giga|tera)?\s*(?P<base>bits?|bytes?|b)?", re.IGNORECASE)
_PER_SECOND = re.compile(r"\s*(/\s*s(ec(ond)?)?|ps|per second)$", re.IGNORECASE)
#: How many of each unit make a second.
_SECONDS = {"s": 1, "ms": 1e3, "us": 1e6, "\N{GREEK SMALL LETTER MU}s": 1e6, "ns": 1e9}


def parse_size(text: str) -> int:
    """Returns the bytes in a text such as `500MB`, `1.5 GiB` or `4096`."""
    number, unit = _split(text, "a size, such as 500MB or 1.5GiB")
    if not unit:
        return round(number)
    return round(number * _bytes_in(unit, text, small_b_is_bits=False))


def parse_rate(text: str) -> float:
    """Returns the bytes per second in a text such as `50GB/s`, `400gbit` or `400 Gb/s`."""
    number, unit = _split(text, "a rate, such as 50GB/s or 400gbit")
    amount = _PER_SECOND.sub("", unit)
    if not amount:
        raise ValueError(f"{text!r} has no unit: write it as in 50GB/s or 400gbit")
    # Whoever writes Gb/s minds the case. In gbps, tc reads bytes and most people read bits.
    return number * _bytes_in(amount, text, small_b_is_bits=amount != unit and amount[0].isupper())


def parse_time(text: str) -> float:
    """Returns the seconds in a text such as `5us`, `1.5 ms` or `2s`."""
    number, unit = _split(text, "a time, such as 5us or 1.5ms")
    unit = re.sub(r"sec(ond)?s?$", "s", unit.lower()).replace("milli", "m").replace("micro", "u").replace("nano", "n")
    if number == 0 and not unit:
        return 0.0
    if unit not in _SECONDS:
        raise ValueError(f"{text!r} needs a unit of time: s, ms, us or ns")
    return number / _SECONDS[unit]


def parse_share(text: str) -> float:
    """Returns the part of a whole in a text such as `10%` or `0.1`."""
    number, unit = _split(text, "a share, such as 10% or 0.1")
    if unit not in ("", "%") or (not unit and number >= 1):
        raise ValueError(f"{text!r} is not a share: write it as in 10% or 0.1")
    return number / 100 if unit else number


def format_count(count: float) -> str:
    """Writes a count as the sizes of models are written, as in `30.53B`."""
    return _in_thousands(count, ("", "k", "M", "B", "T"))


def format_size(size: float) -> str:
    return _in_thousands(size, (" B", " kB", " MB", " GB", " TB", " PB"))


def _in_thousands(value: float, suffixes: tuple[str, ...]) -> str:
    rounded = float(f"{value:.4g}")  # Rounding comes first, so that 999,999 is written as 1M and not as 1000k.
    power = min(int(math.log10(max(rounded, 1)) // 3), len(suffixes) - 1)
    return f"{value / 1000**power:.4g}{suffixes[power]}"


def format_rate(rate: float) -> str:
    return f"{format_size(rate)}/s"


def format_time(seconds: float) -> str:
    if seconds >= 1 or seconds == 0:
        unit = "s"
    elif seconds >= 1e-3:
        unit = "ms"
    else:
        unit = "us"
    return f"{seconds * _SECONDS[unit]:.4g} {unit}"


def _split(text: str, expected: str) -> tuple[float, str]:
    """Returns the number that `text` begins with, and the unit after it."""
    # Normalising turns no-break spaces, the micro sign and full-width digits into their plain forms.
    match = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", text).strip())
    if match is None:
        raise ValueError(f"{text!r} is not {expected}")
    digits = match[1]
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
        whole, decimal = digits.replace(",", ""), digits.replace(",", ".")
        raise ValueError(f"{text!r} is ambiguous: write {whole} or {decimal}")
    if re.fullmatch(r"\d+,\d+([eE].*)?", digits):
        digits = digits.replace(",", ".")
    elif re.fullmatch(r"\d{1,3}([,' ]\d{3})+(\.\d*)?", digits):
        digits = re.sub("[,' ]", "", digits)
    try:
        number = float(digits)
    except ValueError:
        raise ValueError(f"{text!r} is not {expected}") from None
    if number > 1e30:
        raise ValueError(f"{text!r} is too large")
    return number, match[2]


def _bytes_in(unit: str, text: str, small_b_is_bits: bool) -> float:
    match = _AMOUNT.fullmatch(unit)
    if match is None:
        raise ValueError(f"{text!r} has an unknown unit: use B, kB, MB, GB, TB, KiB, MiB, GiB, TiB, mbit or gbit")
    prefix, base = (match["prefix"] or "").lower(), match["base"]
    if base is None or (base == "b" and not small_b_is_bits):
        letter = prefix[:1].upper()
        in_bytes = f"{letter}B or {letter}iB" if letter else "B"
        raise ValueError(f"{text!r} is ambiguous: write {in_bytes} for bytes, or {letter}bit for bits")
    power = "kmgtp".index(prefix[0]) + 1 if prefix else 0
    scale = (1024 if prefix.endswith("i") else 1000) ** power
    return scale / 8 if base == "b" or base.lower().startswith("bit") else scale
