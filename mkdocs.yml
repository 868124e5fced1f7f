# `make docs` builds this into site/. Nothing is fetched, either to build it or to read it.
site_name: jaxroot
strict: true
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
exclude_docs: "*.py\n__pycache__/"
hooks: [docs/hooks.py]
extra_css: [style.css]
watch: [jaxroot, README.md, CHANGELOG.md, CONTRIBUTING.md]

theme:
  name: material
  font: false
  icon: { logo: material/square-root }
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search: { separator: '[\s\-.,:()]+' }
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["docs/hooks.py:AsMarkdown"]
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            members: false
            members_order: source
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Home: README.md
  - Notebooks: notebooks/README.md
  - Solve and train:
      - equations.md
      - methods.md
      - Statuses: statuses.md
      - stochastic.md
      - stability.md
      - training.md
      - flax.md
      - keys.md
      - online.md
      - penalties.md
      - large-data.md
  - Fit a model:
      - formulas.md
      - models.md
      - groups.md
      - survival.md
      - absorbed.md
      - panels.md
      - stacks.md
      - inference.md
      - robustness.md
      - designs.md
      - tables.md
      - plots.md
      - sklearn.md
      - migrating.md
  - Background:
      - mathematics.md
      - performance.md
      - accuracy.md
      - architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
  - Reference:
      - reference/README.md
      - reference/estimates.md
      - reference/solving.md
      - reference/methods.md
      - reference/models.md
      - reference/data.md
      - reference/inference.md
      - reference/theory.md
      - reference/plots.md
      - reference/sklearn.md
      - reference/corner-cases.md
      - reference/file-format.md
