"""Reuse the parse of a file when nothing that it read has changed."""
