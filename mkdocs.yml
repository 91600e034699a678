site_name: dualflat
site_description: Information geometry on JAX
use_directory_urls: false # So that the pages also open from disk.
exclude_docs: |
  draw.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false # Most are not public.
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Which optimizer?: choosing.md
      - From other tools: translations.md
  - Tasks:
      - Fit a model: fitting.md
      - Test and predict: inference.md
      - Censor, bound and cluster: likelihoods.md
      - Fit mixed models and smooths: effects.md
      - Frailty, item response, state space, Gaussian process: latent-variables.md
      - Change the loss: losses.md
      - Solve a differential equation: equations.md
      - Train a network: networks.md
      - Train in PyTorch: pytorch.md
      - Solve a constrained problem: minimize.md
      - Approximate a posterior: posteriors.md
      - Fit a mixture: mixtures.md
      - Improve a policy: policies.md
      - Use your own family or divergence: extending.md
      - Search a black box, find a capacity: recipes.md
      - Scale out: scaling.md
      - Draw pictures: plots.md
  - Geometry:
      - Concepts: concepts.md
      - Distributions: distributions.md
      - Divergences: divergences.md
      - Dually flat spaces: duality.md
      - Metrics, connections and geodesics: geometry.md
  - Reference:
      - Conventions: conventions.md
      - API: reference.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
