"""What can be told of the user's code and templates without running them. Nothing here makes a finding.

- The interpreter, which follows Python source: `interpreter`, on top of `values`, `operations`, `attributes`,
  `program`, `module_names` and `syntax`. These need no Airflow.
- What a file does when it is imported: `at_import`, `callees` and `dag_files`.
- What a task's code will do: `task_code` starts a walk, which notes the events of `task_events`. The walker has four
  layers: `branch_walker`, `value_walker`, `variable_walker` and `task_walker`. `origins` tells whether a live value is
  the same in production, and `real_values` tries an operation on it. `deep_calls` gives a walk room on the stack.
- Whether a name exists and a call fits: `libraries`, `members`, `signatures` and `isolated_code`.
- What is wrong on any path: `loose_code` in the modules of `users_modules`, and `late_binding`.
- What Airflow will render: `template_fields`, `task_templates`, `jinja` and `sample_run`.
- What comes of that: `sample_render` renders one template, with `stand_ins` and within `render_limits`, and
  `renderings` does so once. `sent_values` holds each task's rendered fields for the checks, and `rendered_record`
  writes them down for pytest.
- What the receiver will make of it: `sql_dialects`, `sql_text` and `sql_grammars`; `shell`, `shell_text` and
  `command_source`; `field_types`. `own_methods` tells whether an operator of the user's sends a field as it is.
- What tasks ask of each other: `pulls` and `logical_dates`.

It may use `parsing` and the packages below that, and reaches Airflow only through `compat`.
"""
