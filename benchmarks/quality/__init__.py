"""rnnkit's text tasks beside the tools that people use for them. See docs/quality.md."""
