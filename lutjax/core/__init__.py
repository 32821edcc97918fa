"""Models, their arguments and static settings, and the report."""
