site_name: jaxsample
site_description: A sampling engine on JAX
site_dir: build/manual
# So that the pages also open from disk.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks:
  - docs/reference.py
watch:
  - jaxsample

nav:
  - Start:
      - index.md
      - recipes.md
      - Coming from another library: migrating.md
  - Chains:
      - chains.md
      - kernels.md
      - writing-a-kernel.md
      - hard-targets.md
      - verdict.md
      - experiments.md
  - Other samplers:
      - noise.md
      - direct.md
      - estimates.md
      - filters.md
      - robots.md
      - control.md
      - gradients.md
      - diffusion.md
      - decoding.md
  - In practice:
      - warnings.md
      - plots.md
      - limits.md
      - scale.md
      - performance.md
      - contributing.md
      - compiler.md
  # docs/reference.py adds the API reference.

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.top]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra:
  generator: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Griffe would warn of arguments that share one description.
            docstring_options: {warnings: false}
            docstring_section_style: list
            extensions: [docs/reference.py:Corrections]
            filters: public
            heading_level: 1
            line_length: 88
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: false
            show_source: false
