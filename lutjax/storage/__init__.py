"""The saved file, its schema, and the signature that identifies a model."""
