# The same programs as `make lint`, so the two cannot disagree. `make format` sets them up.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: clang-format
        name: clang-format
        entry: clang-format-19 -i
        language: system
        types: [c]
