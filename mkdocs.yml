site_name: prefeat
strict: true
use_directory_urls: false  # so that site/index.html works without a server
hooks: [docs/site/pages.py]
exclude_docs: /site/
watch: [prefeat, examples, README.md, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, toc.integrate, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site/examples.py]
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}  # subclasses take **options

nav:
  - Overview: index.md
  - tutorial.md
  - How to:
      - Distil a language model: distil.md
      - Train a draft head or an autoencoder: draft-head-and-sae.md
      - Cache diffusion latents: latents.md
      - Train a step predictor: step-predictor.md
      - Probe a vision model: probe.md
      - Move from safetensors: import-export.md
      - Train on many GPUs: frameworks.md
  - Build:
      - building.md
      - inputs.md
      - models.md
      - images.md
      - video.md
      - clusters.md
      - writing.md
  - Train:
      - reading.md
      - sampling.md
      - workloads.md
      - cache.md
  - Keep:
      - analysis.md
      - editing.md
      - object-storage.md
      - integrity.md
  - Reference:
      - api.md
      - commands.md
      - performance.md
      - format.md
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
not_in_nav: /examples/
