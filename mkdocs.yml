site_name: mdpgrad
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [style.css]
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/mathematics.py]
markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - toc: {toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_if_no_docstring: true
            show_labels: false
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            separate_signature: true
            show_signature_annotations: true
            extensions: [griffe_sphinx]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
nav:
  - index.md
  - tour.md
  - own-code.md
  - Guide:
      - models.md
      - files.md
      - operators.md
      - gradients.md
      - average-reward.md
      - checking.md
      - sweeps.md
      - methods.md
      - command-line.md
  - Tutorials:
      - tutorials/convergence-rates.md
      - tutorials/chain-lengths.md
      - tutorials/constraints.md
      - tutorials/exploration.md
      - tutorials/bus-engines.md
      - tutorials/inverse-rl.md
      - tutorials/reward-design.md
      - tutorials/queue.md
      - tutorials/savings.md
  - Reference:
      - terms.md
      - theory.md
      - accuracy.md
      - performance.md
      - peers.md
      - api.md
      - architecture.md
