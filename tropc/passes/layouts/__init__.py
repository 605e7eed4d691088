"""The ways to lay a contraction out for vector registers.

Each one is a `Nest` with a different vector axis, and the copies that make that axis contiguous:

- channel-tiled: output channels. The input may have any layout, weights are packed in panels one tile wide,
  and the output is channels-last. With one row, this streams the weights.
- spatial: positions, for few or grouped channels. The input is planar, strides are split into phases, and
  trailing axes may be flattened into one long run. The output is planar.
- depthwise: groups, with input and output channels-last.

A stencil is no nest: its vectors follow the rows of a planar input, which it reads in place.

A matrix product is the channel-tiled case along its columns or along its rows.

- streamed: for a CSPNN stage, any axis; for a matrix product with few results per row, the reduced axis.
"""
