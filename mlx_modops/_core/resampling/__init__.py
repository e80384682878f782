"""Sparse resampling matrices for one axis, as small hashable descriptions."""
