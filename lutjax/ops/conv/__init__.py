"""Convolutions and their gradients, split by stride phase."""
