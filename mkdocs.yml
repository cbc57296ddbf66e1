site_name: raybench
use_directory_urls: false  # so that site/index.html can be opened as a file

theme:
  name: mkdocs
  color_mode: auto
  user_color_mode_toggle: true  # without it, the theme ignores `auto`
  nav_style: dark
  highlightjs: false  # it would be fetched from another host
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Findings: findings.md
  - How to:
      - data.md
      - models.md
      - metrics.md
      - search.md
      - results.md
      - scaling.md
      - extending.md
      - studies.md
  - Verdicts: verdicts.md
  - Reference:
      - keys.md
      - commands.md
      - python.md
      - formats.md
      - performance.md
  - Development: development.md
