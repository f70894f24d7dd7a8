site_name: comp_keras
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            merge_init_into_class: true
            members: false
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
nav:
  - Choosing: index.md
  - inputs.md
  - compositional_nets.md
  - boxes.md
  - teaching.md
  - data.md
  - commands.md
  - serving.md
  - layers.md
  - results.md
  - performance.md
  - method.md
  - fidelity.md
  - api.md
  - architecture.md
