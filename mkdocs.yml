# `make docs` builds the manual into build/site, and `.venv/bin/mkdocs serve` shows it as you edit.
site_name: Tenure
site_description: Supervised PyTorch training that survives crashes and code changes, bit for bit
site_dir: build/site
use_directory_urls: false  # So the built pages open from a disk, with no server.
strict: true
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /repository/

nav:
  - index.md
  - tutorial.md
  - Guides:
      - scripts.md
      - operating.md
      - experiments.md
      - jobs.md
      - data.md
      - ranks.md
      - clusters.md
      - troubleshooting.md
  - Reference:
      - state.md
      - commands.md
      - api.md
      - formats.md
      - performance.md
  - design.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The pages fetch nothing from other sites.
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  # A `mermaid` block is shown as text, since the theme would fetch its script from another site.
  - pymdownx.superfences
  - toc: {permalink: true}

hooks: [docs/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
