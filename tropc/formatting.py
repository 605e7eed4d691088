"""Numbers and users' text, as reports show them."""

from rich.filesize import decimal

_PREFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""), (1e-3, "m"), (1e-6, "µ"), (1e-9, "n"), (1e-12, "p"))


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def format_count(number: int) -> str:
    for size, suffix in ((10**9, "G"), (10**6, "M")):
        if number >= size:
            return f"{number / size:.2f} {suffix}"
    return f"{number:,}"


def format_bytes(size: int) -> str:
    return f"{size} B" if size < 1000 else decimal(size)


def scaled(value: float, unit: str, like: float | None = None) -> str:
    """Three digits, with the prefix that suits `like`, by default the value itself."""
    size = abs(float(f"{value if like is None else like:.3g}"))
    scale, prefix = next((each for each in _PREFIXES if size >= each[0]), _PREFIXES[-1] if size else (1, ""))
    return f"{value / scale:.3g} {prefix}{unit}".rstrip()
