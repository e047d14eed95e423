"""Small experiments on how recurrent networks learn. docs/experiments.md reports what they show."""
