"""Models and compiled code on disk: one container format, which both the cache and saved files use."""
