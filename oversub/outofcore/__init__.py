"""Operations on more data than GPU memory and RAM can hold at once.

`layout` and `planner` are arithmetic on shapes and addresses. `tiler` decides whether a call is run
whole, tiled or refused. `progress` tells a terminal how far it has come. The rest are the
algorithms, for any NumPy-like arrays. `oversub.frameworks` attaches them.
"""
