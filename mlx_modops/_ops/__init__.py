"""One package for each family of ops."""
