"""What can be told of the user's code and templates without running them. Nothing here makes a finding.

- The interpreter, which follows Python source: `interpreter`, on top of `values`, `operations`, `attributes`,
  `program` and `syntax`. These need no Airflow.
- What a file does when it is imported: `at_import`, `callees` and `dag_files`.
- What a task's code will do: `task_code` starts `task_walker`, which notes the events of `task_events`. `libraries`,
  `signatures` and `isolated_code` tell whether a name exists and whether a call fits.
- What Airflow will render: `template_fields`, `task_templates`, `search_path`, `jinja` and `sample_run`.
- What comes of that: `sample_render` renders one template, with `stand_ins` and within `render_limits`, and
  `renderings` does so once. `sent_values` holds each task's rendered fields for the checks, and `rendered_record`
  writes them down for pytest.
- What tasks ask of each other: `pulls` and `logical_dates`.

It may use `parsing` and the packages below that, and reaches Airflow only through `compat`.
"""
