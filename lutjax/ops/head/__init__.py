"""Clustered output layers."""
