"""The rule interface, and the planner that selects, verifies and calibrates rewrites."""
