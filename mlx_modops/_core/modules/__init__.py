"""The base of every layer, with weight tying and PyTorch's naming."""
