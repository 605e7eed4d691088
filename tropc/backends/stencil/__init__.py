"""The CPU schedule for stencils. `passes/stencils` has the tile and its tail policy.

Padding is never stored. A row that lies outside the input is read from the stencil's border instead, by a
choice of pointer, and a vector that overhangs a row's end takes its other lanes from a register. The scan for
NaN looks at the vectors that the tile loads anyway.
"""
