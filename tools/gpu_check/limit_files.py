"""How the build step describes the kernels that measure the card's limits."""

from dataclasses import dataclass

CUBIN, DESCRIPTIONS = "limits.cubin", "limits.json"
THREADS = 256


@dataclass(frozen=True)
class LimitKernel:
    """`symbol(values, int rounds)`, where `values` holds three words for each of a block's `THREADS`."""

    symbol: str
    kind: str
    pairs_per_round: int
