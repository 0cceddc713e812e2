"""Answers to the Variable and Connection lookups of a parse, and placeholders for those that nobody seeded."""
