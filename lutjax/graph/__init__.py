"""The graph of a traced function, and its evaluation with or without rewrites."""
