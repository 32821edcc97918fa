"""Pattern matchers that are shared by several methods."""
