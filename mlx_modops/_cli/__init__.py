"""The `check` command. No other part of the library imports it."""
