"""Unfold, fold and the pixel shuffles."""
