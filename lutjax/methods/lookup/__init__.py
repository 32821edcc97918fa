"""The `Lookup` rule, which replaces layers over ids by reads of precomputed tables."""
