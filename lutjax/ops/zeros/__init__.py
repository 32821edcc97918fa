"""Convolutions that skip predicted zeros."""
