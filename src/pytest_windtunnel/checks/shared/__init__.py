"""What several checks use. Nothing here is an item, and nothing here imports a check.

- `wording`: phrases for messages. `import_advice` and `upgrade_advice`: fixes for errors of the import.
- `facts`: what a check's `describe_file` noted, read back for its `check_folder`.
- `stable_form`, `dag_diff` and `dag_graph`: serialized Dags made comparable, compared, and drawn.
- `text_diff`: how two texts differ.
"""
