"""Lookup tables, and convolutions that read them."""
