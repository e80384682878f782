"""im2col (unfold) and col2im (fold)."""
