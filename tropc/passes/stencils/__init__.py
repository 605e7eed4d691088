"""How a stencil is tiled, and what that costs. `layouts/direct.py` says which layers get one."""
