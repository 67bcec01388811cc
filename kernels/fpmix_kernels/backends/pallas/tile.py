"""The tile that every Pallas product works in."""

# The side of a tile, and the terms of a sum that share a scale.
TILE = 128
