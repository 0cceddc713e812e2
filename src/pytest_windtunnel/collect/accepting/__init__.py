"""The two ways to live with a finding: a comment in place, and the baseline."""
