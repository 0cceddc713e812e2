"""Keeps the record of a file for as long as nothing that its parse read has changed."""
