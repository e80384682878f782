"""Grid sampling and affine grids."""
