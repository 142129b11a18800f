site_name: tf-blocksparse
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: "*.py"

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false  # so that building the manual needs no compiled library
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            docstring_options: { ignore_init_summary: true, warn_missing_types: false }
            docstring_section_style: list
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Start here: index.md
  - Installing: install.md
  - Tutorials:
      - Speed up a model that you serve: tutorials/speed-up.md
      - Train a sparse model: tutorials/train.md
      - Move from openai/blocksparse: tutorials/move.md
  - Guides:
      - optimize: optimize.md
      - prune: prune.md
      - Serving: serving.md
      - Sparse training: training.md
      - Converting a model: models.md
      - Keras layers: layers.md
      - Layouts: layouts.md
      - Matrix products: matmul.md
      - Convolution: convolution.md
      - Attention: attention.md
      - Norms: norms.md
      - Packed and int8 weights: packed.md
      - Experts and tensor masks: experts.md
      - Several devices: distributed.md
  - Reference:
      - The interface: api.md
      - Whole models: api/models.md
      - Ops: api/ops.md
      - Layouts: api/layouts.md
      - Masks: api/masks.md
      - Layers: api/layers.md
      - Compatibility calls: api/compat.md
      - Rules for every op: ops.md
      - openai/blocksparse names: migrating.md
      - Performance: performance.md
      - Limits: limits.md
      - Changelog: changelog.md
  - Internals:
      - Architecture: architecture.md
      - The CPU back end: cpu.md
      - The CUDA back end: gpu.md
      - Testing: testing.md
