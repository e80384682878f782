"""Batch, instance and group norm."""
