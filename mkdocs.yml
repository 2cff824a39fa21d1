site_name: gamp_jax
use_directory_urls: false # The built pages then open from disk.
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Home: index.md
  - choosing.md
  - iteration.md
  - Using it:
      - running.md
      - data.md
      - uncertainty.md
      - estimators.md
      - Theory: theory.md
      - sweeps.md
      - gradients.md
      - tuning.md
      - scaling.md
      - command.md
  - Catalogue:
      - models.md
      - factors.md
  - Writing your own:
      - extending.md
      - graphs.md
      - solvers.md
  - Reference:
      - limits.md
      - api.md
      - names.md
      - performance.md
      - architecture.md
      - contributing.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/signatures.py]
            docstring_options:
              # Types are in the signatures, and one entry may describe several arguments.
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
