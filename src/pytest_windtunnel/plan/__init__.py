"""What a change does to production: the working tree against its merge base.

- `planner` leads the work, and `outline` is its result.
- `base_checkout` is the base: `repository` asks git, `base_tree` copies the checkout as it was, and `base_process`
  has `base_run` parse there, behind `write_guard`.
- In a file's child, `file_usage` notes what every file reads and uses. `behaviour` describes the Dags of a file
  that the change can reach, with `plain_values`, `code_reach`, `source_forms`, `module_finder` and `line_trace`.
  `backlog` counts the runs of a catch-up. `notes` holds what they note, and `parses` asks for it.
- In pytest, `reach` chooses those files and `sides` pairs their Dags. `dag_changes` compares a pair, with `sent_text`,
  `code_layout`, `named_files` and `last_mask`. `unseen` finds what no pair shows, with `unshown_code` and `code_steps`.
- `consequences`, `needs`, `differences` and `caveats` put it in words.
- `rendered_files` writes the files of `--airflow-render`.
"""
