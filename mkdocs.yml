site_name: pytest-windtunnel
exclude_docs: make_options.py
not_in_nav: /checks/*
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme: readthedocs
nav:
  - index.md
  - Checking a folder: [checks.md, plan.md, adopting.md, upgrading.md, secrets.md, house-rules.md, per-file.md, reports.md]
  - Writing tests: [unit-testing.md, operations.md, platform.md, fixtures.md, corpus.md, database.md, coverage.md]
  - Running: [options.md, sandbox.md, ci.md, large-repositories.md, watch.md, speed.md]
  - About: [how-it-works.md, limits.md, moving.md, development.md]
