"""The parts of `load_torch`: file readers, name matching, layout selection and reports."""
