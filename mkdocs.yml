site_name: pytest-windtunnel
exclude_docs: make_options.py
not_in_nav: /checks/*
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme: readthedocs
nav:
  - Start: [index.md, adopting.md, checks.md, plan.md, unit-testing.md, glossary.md]
  - Guides:
      - secrets.md
      - ci.md
      - operations.md
      - platform.md
      - house-rules.md
      - corpus.md
      - per-file.md
      - watch.md
      - coverage.md
      - large-repositories.md
      - upgrading.md
      - moving.md
  - Reference: [options.md, fixtures.md, reports.md, baseline-format.md, sandbox.md, database.md, limits.md]
  - Internals: [how-it-works.md, evidence.md, speed.md, development.md]
