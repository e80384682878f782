"""Ops that several families build on."""
