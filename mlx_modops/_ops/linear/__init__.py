"""The linear (fully connected) op and layers."""
