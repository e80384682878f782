"""The algorithms that compute a pass of a convolution."""
