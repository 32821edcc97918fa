"""Digests that are equal in every process."""

import hashlib


def compute_digest(*parts: object) -> str:
    """Returns the hexadecimal SHA-256 digest of `repr(parts)`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()
