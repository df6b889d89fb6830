site_name: open_rl
site_description: Reinforcement learning for language models
strict: true
use_directory_urls: false  # So the pages open from the disk, without a server.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The theme's fonts come from another host.
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - index.md
  - A project:
      - first-run.md
      - data.md
      - audit.md
      - sft-and-dpo.md
      - tools.md
      - tasks.md
      - results.md
      - clusters.md
  - Further guides:
      - callbacks.md
      - lora.md
      - images.md
      - roles.md
      - server.md
      - trl-and-verl.md
      - open-instruct.md
  - Reference:
      - reference/settings.md
      - reference/python.md
      - reference/callbacks.md
      - reference/data.md
      - reference/sft-and-dpo.md
      - reference/rewards.md
      - reference/code.md
      - reference/audit.md
      - reference/failures.md
      - reference/episodes.md
      - reference/agents.md
      - reference/libraries.md
      - reference/environment-kinds.md
      - reference/algorithms.md
      - reference/models.md
      - reference/runs.md
      - reference/metrics.md
      - reference/report.md
      - reference/evals.md
      - reference/vllm.md
      - reference/gpus.md
      - reference/launch.md
      - reference/performance.md
      - reference/tested.md
  - For contributors:
      - architecture.md
      - contributing.md
