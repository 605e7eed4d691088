"""What each PTX instruction reads, writes and multiplies. An opcode that is on no list fails the audit."""

import re
from collections.abc import Iterator, Mapping

from tropc.backends.cuda.flow import OUTSIDE, Operand, Registers, Step, literal


def _opcodes(words: str) -> frozenset[str]:
    return frozenset(words.split())


_LOADS = _opcodes("ld ldu atom")
_WRITE_NO_REGISTER = _opcodes("st red cp bar barrier membar fence prefetch")
_COMPUTE = _opcodes("""
    add addc sub subc abs neg min max and or xor not cnot lop3 shl shr shf bfe bfi bfind brev clz popc prmt
    set setp selp slct testp copysign mov cvt cvta shfl vote redux activemask
""")
_PRODUCTS = _opcodes("mul mul24 mad mad24 madc fma")
_OTHER_PRODUCTS = _opcodes("div rem rcp sqrt rsqrt ex2 lg2 sin cos tanh dp2a dp4a mma wmma")
_WRITE_REGISTERS = _LOADS | _COMPUTE | _PRODUCTS | _OTHER_PRODUCTS

_COMMENT = re.compile(r"//.*")
_FUNCTION = re.compile(
    r"\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)[^{;]*\{(.*?)(?=\.entry\s|\.func\s|\Z)", re.DOTALL
)
_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+):|(?:@(!?)(\S+)\s+)?([^\s;]+)\s*([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_NAME = re.compile(r"(?<![\w.])[%a-zA-Z_$][\w$]*")
_INTEGER = re.compile(r"(-?(?:0x[0-9a-fA-F]+|[1-9]\d*|0))U?")
_INTEGER_TYPE = re.compile(r".*\.[su](16|32|64)")


class _Reader:
    def __init__(self, kernel: str, labels: Mapping[str, int], functions: Mapping[str, str]) -> None:
        self.kernel, self.labels, self.functions = kernel, labels, functions
        self.registers = Registers()

    def _operand(self, text: str) -> Operand:
        if text in self.registers:
            return Operand(self.registers[text], self.registers[text])
        if number := _INTEGER.fullmatch(text):
            return literal(int(number[1], 0))
        reads = 0
        for name in _NAME.findall(text):
            reads |= self.registers[name]
        return Operand(reads, reads if text in self.registers else OUTSIDE)

    def step(self, negation: str, predicate: str, mnemonic: str, text: str) -> Step:
        guard = self.registers[predicate] * (-1 if negation else 1) if predicate else 0
        opcode = mnemonic.partition(".")[0]
        if opcode in ("ret", "exit", "trap"):
            return Step(mnemonic, guard=guard, continues=False)
        if opcode == "bra" and text in self.labels:
            return Step(mnemonic, guard=guard, jumps=(self.labels[text],), continues=False)
        if opcode == "call" and self.functions.keys() & _NAME.findall(text):
            return Step(mnemonic)
        if opcode not in _WRITE_REGISTERS:
            return Step(mnemonic, is_known=opcode in _WRITE_NO_REGISTER and ".red." not in mnemonic)

        result, *sources = (self._operand(operand.strip()) for operand in _OPERAND.findall(text))
        is_argument = mnemonic.startswith("ld.param") and f"[{self.kernel}_param_" in text
        reads = OUTSIDE if opcode in _LOADS and not is_argument else 0
        for source in sources:
            reads |= source.reads
        factors: tuple[Operand, ...] = ()
        if opcode in _PRODUCTS:
            are_integers = _INTEGER_TYPE.fullmatch(mnemonic)
            factors = tuple(each if are_integers else Operand(each.reads) for each in sources[:2])
        elif opcode in _OTHER_PRODUCTS:
            factors = (Operand(reads),)
        scale = sources[0].scale if opcode == "mov" else OUTSIDE
        return Step(mnemonic, reads, result.reads, scale, guard, factors)


def _reached(kernel: str, functions: Mapping[str, str], body: str) -> Iterator[str]:
    """The kernel's body, then that of each function which it can call."""
    seen, waiting = {kernel}, [body]
    while waiting:
        yield (current := waiting.pop())
        called = [name for name in functions if name not in seen and name in current]
        seen.update(called)
        waiting += [functions[name] for name in called]


def _steps(kernel: str, body: str, functions: Mapping[str, str]) -> list[Step]:
    """Calls are not followed. Callees come last, where no path leads, so all their values count as data."""
    statements: list[list[str]] = []
    labels: dict[str, int] = {}
    for text in _reached(kernel, functions, body):
        for label, *statement in _STATEMENT.findall(text):
            if label:
                labels[label] = len(statements)
            elif not statement[2].startswith("."):
                statements.append(statement)
    inside = {label: index for label, index in labels.items() if index < len(statements)}
    reader = _Reader(kernel, inside, functions)
    return [reader.step(*statement) for statement in statements]


def ptx_steps(ptx: str) -> dict[str, list[Step]]:
    """For each kernel."""
    found = _FUNCTION.findall(_COMMENT.sub("", ptx))
    functions = {name: body for kind, name, body in found if kind == "func"}
    return {name: _steps(name, body, functions) for kind, name, body in found if kind == "entry"}
