"""Findings in, text out: the baseline, ignore comments, the terminal, Markdown, SARIF and GitHub's annotations.

This package may use `checks` and all below it. It knows nothing of pytest's items, which hand it their findings.
"""
