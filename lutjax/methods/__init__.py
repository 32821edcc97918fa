"""The four methods, each with its rule, its patterns and its fitting. None imports another."""
