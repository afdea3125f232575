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
      - modernbert.md
      - pretraining.md
      - fine-tuning.md
      - tasks.md
      - lora.md
      - search.md
      - led.md
      - predicting.md
      - tables.md
      - training.md
      - scaling.md
      - migrating.md
  - Do research:
      - experiments.md
      - add-a-task.md
      - add-a-family.md
      - attention.md
      - encoder.md
      - char-lm.md
      - poolingformer.md
      - kernels.md
  - Results:
      - gpu-performance.md
      - performance.md
      - paper.md
  - Reference:
      - reference/python.md
      - reference/keys.md
      - reference/commands.md
  - The project:
      - architecture.md
      - development.md
