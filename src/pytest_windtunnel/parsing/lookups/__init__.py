"""Answers the Variables and Connections that a Dag file asks for as it is imported.

`answers` gives the values and records each lookup. `placeholder_values` makes up those that nobody seeded, and
`placeholders` decides which keys get one and what that excuses.
This package may use the records, `user_code`, `secret_parts` and the sandbox's seeds.
"""
