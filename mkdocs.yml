site_name: polarrig
site_dir: build/manual
strict: true
use_directory_urls: false # The built pages then also work without a web server.

# This theme comes with MkDocs, and bundles its fonts. highlight.js would load from another host.
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [style.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

hooks: [tools/manual_references.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.highlight: {noclasses: true, pygments_lang_class: true, pygments_style: friendly}
  - pymdownx.superfences

nav:
  - Overview: index.md
  - Installation: install.md
  - Tutorials:
      - tutorials/videos.md
      - tutorials/capture-day.md
      - tutorials/sfp.md
  - Getting footage:
      - rig.md
      - recording.md
      - calibration.md
      - import.md
      - synchronization.md
      - simulation.md
  - Labelling:
      - annotation.md
      - people.md
      - body-model.md
      - review.md
  - Using the labels:
      - export.md
      - motion.md
      - sfp.md
      - python.md
  - Reference:
      - troubleshooting.md
      - glossary.md
      - reference/commands.md
      - reference/settings.md
      - reference/api.md
      - formats.md
      - benchmarks.md
      - architecture.md
