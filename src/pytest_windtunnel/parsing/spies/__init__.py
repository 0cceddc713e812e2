"""Spies note what running code does: what it reads, where it connects, and when it asks the clock."""
