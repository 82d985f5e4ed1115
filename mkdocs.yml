site_name: kfac_lite
site_description: K-FAC for JAX, as a drop-in Optax optimizer.
strict: true
validation:
  omitted_files: warn
  anchors: warn
extra_css: [style.css]
hooks: [scripts/render_mathematics.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    primary: blue grey
markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Switch:
      - From AdamW: quickstart.md
      - From Muon: muon.md
      - From kfac-jax: kfac-jax.md
  - Guides:
      - nnx.md
      - frameworks.md
      - fine-tuning.md
      - distributed.md
      - surrogates.md
      - science.md
      - agents.md
      - libraries.md
      - tuning.md
      - examples.md
      - utilities.md
  - Background:
      - why.md
      - models.md
      - mathematics.md
      - benchmarks.md
      - Results on a GPU: results/full/results.md
      - Results on a CPU: results/cpu/results.md
  - Reference:
      - api.md
      - api-utilities.md
