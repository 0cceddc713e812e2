"""Checks: pure functions from a corpus and the settings to findings."""
