"""What a device says of itself, and which of its cores to measure on."""

import re
from dataclasses import dataclass

from tropc.errors import TropcError
from tropc.runtime.devices.runner import Runner

_CPUS = "/sys/devices/system/cpu"
# ARM kernels give only the number of a core's design. These are Arm's own, whose implementer is 0x41.
_ARM_CORES = {
    **{0xC07: "A7", 0xC08: "A8", 0xC09: "A9", 0xC0E: "A17", 0xC0F: "A15", 0xD03: "A53", 0xD04: "A35"},
    **{0xD05: "A55", 0xD07: "A57", 0xD08: "A72", 0xD09: "A73", 0xD0A: "A75", 0xD0B: "A76", 0xD0D: "A77"},
    **{0xD41: "A78", 0xD42: "A78AE", 0xD44: "X1", 0xD46: "A510", 0xD47: "A710", 0xD48: "X2", 0xD4D: "A715"},
    **{0xD4E: "X3", 0xD80: "A520", 0xD81: "A720", 0xD82: "X4", 0xD85: "X925", 0xD87: "A725"},
}


@dataclass(frozen=True)
class Machine:
    """`cores` counts those that programs may use. The rest describes the first of the `pinned` ones."""

    name: str
    system: str
    architecture: str
    cpu: str
    cores: int
    pinned: list[int]
    governor: str | None
    max_hertz: float | None
    features: list[str]


def _fields(text: str) -> dict[str, str]:
    return dict(re.findall(r"^(.+?)[ \t]*:[ \t]*(.*)$", text, re.MULTILINE))


def _numbers(ranges: str) -> list[int]:
    """From the kernel's "0-3,6"."""
    return [
        n for low, high in re.findall(r"(\d+)-?(\d*)", ranges) for n in range(int(low), int(high or low) + 1)
    ]


def usable_cores(runner: Runner) -> list[int]:
    allowed = _numbers(_fields(runner.peek("/proc/self/status")).get("Cpus_allowed_list", "0"))
    online = _numbers(runner.peek(f"{_CPUS}/online")) or allowed
    return [core for core in allowed if core in online]


def _number(runner: Runner, core: int, file: str) -> int:
    text = runner.peek(f"{_CPUS}/cpu{core}/{file}")
    return int(text) if text.isdecimal() else 0


def choose_cores(runner: Runner, usable: list[int], count: int, first: int | None) -> list[int]:
    """The fastest, and a core's second thread last. Ties go upwards, since core 0 takes most interrupts."""
    if first is not None and (not isinstance(first, int) or first not in usable):
        raise TropcError(f"--core: {runner.name} has no usable core {first!r}. Choose one of {usable}.")
    speed = {
        n: (_number(runner, n, "cpu_capacity"), _number(runner, n, "cpufreq/cpuinfo_max_freq"))
        for n in usable
    }
    chosen: list[int] = []
    busy: set[int] = set()
    for _ in range(min(count, len(usable))):
        core = max(set(usable) - set(chosen), key=lambda n: (n == first, n not in busy, speed[n], n))
        chosen.append(core)
        busy.update(_numbers(runner.peek(f"{_CPUS}/cpu{core}/topology/thread_siblings_list")))
    return chosen


def _cpu(fields: dict[str, str]) -> str:
    if "CPU part" not in fields:
        return fields.get("model name", "unknown")
    maker, part = fields.get("CPU implementer"), fields["CPU part"]
    design = _ARM_CORES.get(int(part, 16)) if maker == "0x41" else None
    return f"Cortex-{design}" if design else f"ARM core {part} of implementer {maker}"


def _blocks(cpuinfo: str) -> list[dict[str, str]]:
    return [_fields(block) for block in cpuinfo.split("\n\n")]


def cpu_names(cpuinfo: str) -> set[str]:
    """What `Machine.cpu` may be, depending on the core."""
    blocks = _blocks(cpuinfo)
    return set(map(_cpu, [block for block in blocks if "processor" in block] or blocks))


def describe(runner: Runner, usable: list[int], pinned: list[int]) -> Machine:
    blocks = _blocks(runner.peek("/proc/cpuinfo"))
    fields = next((block for block in blocks if block.get("processor") == str(pinned[0])), blocks[0])
    system = f"Linux {runner.peek('!uname -r')}"
    android = "!{ getprop ro.build.version.release && getprop ro.product.model; } 2>/dev/null"
    release, _, model = runner.peek(android).partition("\n")
    return Machine(
        name=model or runner.peek("/proc/device-tree/model") or runner.peek("!uname -n"),
        system=f"Android {release}, {system}" if release else system,
        architecture=runner.kernel,
        cpu=_cpu(fields),
        cores=len(usable),
        pinned=pinned,
        governor=runner.peek(f"{_CPUS}/cpu{pinned[0]}/cpufreq/scaling_governor") or None,
        max_hertz=_number(runner, pinned[0], "cpufreq/cpuinfo_max_freq") * 1e3 or None,
        features=fields.get("flags", fields.get("Features", "")).split(),
    )
