site_name: jaxfused
site_description: optax's optimizers on in-place GPU kernels
# `make docs` links the checkout's pages into this folder.
docs_dir: build/pages
site_dir: build/site
exclude_docs: __pycache__/

nav:
  - Home: README.md
  - Guides:
      - docs/choosing.md
      - docs/whole-step.md
      - docs/fine-tuning.md
      - docs/numerics.md
      - docs/from-torch.md
      - docs/checkpoints.md
  - Optimizers:
      - docs/muon.md
      - docs/muon-recipes.md
      - docs/soap.md
      - docs/optimizers.md
      - docs/guard.md
  - Memory:
      - docs/memory.md
      - docs/in-backward.md
  - Running on the kernels:
      - docs/routes.md
      - docs/cards.md
      - docs/devices.md
      - docs/axes.md
  - Measurements:
      - docs/performance.md
      - docs/time-to-loss.md
      - docs/benchmark.md
  - Reference:
      - docs/api.md
      - docs/architecture.md
      - docs/contributing.md
      - CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.magiclink
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true

plugins:
  - offline  # So that the search works in a site that is opened from the disk.
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/exports.py]
            filters: ["!^_"]
            heading_level: 3
            docstring_section_style: list
            separate_signature: true
            show_source: false
            show_bases: false
            show_root_toc_entry: false
            show_root_full_path: false
