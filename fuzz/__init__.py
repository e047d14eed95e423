"""A coverage-guided fuzzer for rnnkit's parsers. The property tests share its targets and seed files."""
