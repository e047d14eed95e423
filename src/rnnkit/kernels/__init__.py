"""The builder that all of rnnkit's machine code is written in, and the means to compile and launch it."""
