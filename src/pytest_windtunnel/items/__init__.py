"""Our pytest items, and how their results are reported."""
