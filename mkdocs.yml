site_name: longformer-jax
site_description: Longformer in JAX and Flax, on fast banded attention
strict: true
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
hooks: [docs/reference/generate.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            docstring_options: {warn_unknown_params: false}
nav:
  - index.md
  - tutorial.md
  - Use a model:
      - converting.md
      - predicting.md
      - search.md
      - exporting.md
      - tables.md
  - Train:
      - fine-tuning.md
      - tasks.md
      - training.md
      - scaling.md
  - Do research:
      - attention.md
      - encoder.md
      - models.md
      - experiments.md
      - add-a-task.md
      - add-a-family.md
      - kernels.md
  - results.md
  - Reference:
      - reference/python.md
      - reference/keys.md
      - reference/commands.md
  - The project:
      - architecture.md
      - development.md
