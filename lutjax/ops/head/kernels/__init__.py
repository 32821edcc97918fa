"""The CPU kernel of a clustered head."""
