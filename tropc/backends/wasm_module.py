"""The binary format of a WebAssembly module, as far as the audit and the link need it."""

from collections.abc import Iterator

MAGIC = b"\0asm"
_HEADER_BYTES = 8
_CUSTOM, _IMPORTS, _CODE = 0, 2, 10
_FUNCTION_NAMES = 1


class Reader:
    """Raises `EOFError` at the end of its bytes."""

    def __init__(self, content: bytes) -> None:
        self._content, self._position = content, 0

    @property
    def remaining(self) -> int:
        return len(self._content) - self._position

    def take(self, count: int) -> bytes:
        if count > self.remaining:
            raise EOFError("it is cut short")
        self._position += count
        return self._content[self._position - count : self._position]

    def byte(self) -> int:
        return self.take(1)[0]

    def number(self) -> int:
        """LEB128, read as unsigned."""
        value = shift = 0
        while (byte := self.byte()) & 0x80:
            value, shift = value | (byte & 0x7F) << shift, shift + 7
        return value | byte << shift

    def sized(self) -> bytes:
        return self.take(self.number())

    def text(self) -> str:
        return self.sized().decode(errors="replace")

    def sections(self) -> Iterator[tuple[int, "Reader"]]:
        while self.remaining:
            yield self.byte(), Reader(self.sized())


def _sized(content: bytes) -> bytes:
    size = len(content)
    *first, last = (size >> shift & 0x7F for shift in range(0, size.bit_length() or 1, 7))
    return bytes([*(group | 0x80 for group in first), last]) + content


def custom_section(name: str, content: bytes) -> bytes:
    """It may be appended to any module."""
    return bytes([_CUSTOM]) + _sized(_sized(name.encode()) + content)


def _instructions_of(body: Reader) -> bytes:
    for _ in range(body.number()):  # each group of locals has a count and a type
        body.number(), body.byte()
    return body.take(body.remaining)


def functions_of(module: bytes) -> list[tuple[str, bytes]]:
    """The name and the instructions of each function, in the order by which calls number them."""
    bodies: list[bytes] = []
    names: dict[int, str] = {}
    for kind, section in Reader(module[_HEADER_BYTES:]).sections():
        if kind == _IMPORTS and section.number():
            raise ValueError("it has imports")
        if kind == _CODE:
            bodies += [_instructions_of(Reader(section.sized())) for _ in range(section.number())]
        if kind == _CUSTOM and section.text() == "name":
            for subject, table in section.sections():
                if subject == _FUNCTION_NAMES:
                    names |= {table.number(): table.text() for _ in range(table.number())}
    if bodies and not names:
        raise ValueError("its names were stripped")
    return [(names.get(index, f"function {index}"), body) for index, body in enumerate(bodies)]


def function_address(index: int) -> int:
    """Functions have numbers and no addresses. The audit follows calls by these, which no body spans."""
    return index << 32
