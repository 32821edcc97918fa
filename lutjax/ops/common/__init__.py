"""Utilities that are shared by several ops: geometry, loops, expressions and configuration."""
