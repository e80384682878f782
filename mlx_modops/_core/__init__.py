"""Shared machinery of the ops: validation, layouts, geometry, autodiff, plans and state."""
