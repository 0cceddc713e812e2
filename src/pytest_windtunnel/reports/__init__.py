"""Findings in, text out: the baseline, ignore comments, the terminal, Markdown, SARIF and annotations."""
