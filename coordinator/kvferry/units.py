"""Sizes in bytes, as people write and read them."""

import re
from decimal import Decimal

_NUMBER = r"\d[\d_]*\.?\d*|\.\d+"
_WRITTEN_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(i?))?(?:b|bytes?)?", re.IGNORECASE)


class Size(int):
    """A number of bytes. Prints with a binary unit."""

    @classmethod
    def parse(cls, value: object) -> "Size":
        """Read bytes, or text with a unit: `KiB` and `Ki` are 1,024 bytes, `KB` and `K` are 1,000."""
        match = _WRITTEN_SIZE.fullmatch(str(int(value) if isinstance(value, Size) else value).strip())
        if not match or not (match[2] or float(Decimal(match[1])).is_integer()):
            raise ValueError(f'expected a size such as "2GiB" or "500 MB", got {value!r}')
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return cls(Decimal(number) * (1024 if binary else 1000) ** power)

    @staticmethod
    def bare_number(value: object) -> float | None:
        """The number, if `value` is a size written without any unit, such as `5`, `5.0` or `"5"`."""
        text = str(value).strip()
        return float(Decimal(text)) if re.fullmatch(_NUMBER, text) else None

    def __str__(self) -> str:
        power = min(max(self.bit_length() - 1, 0) // 10, 4)
        return f"{round(self / 1024**power, 2):g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
