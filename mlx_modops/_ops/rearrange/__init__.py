"""Data movement ops: padding, unfold, fold, pixel shuffle and flatten."""
