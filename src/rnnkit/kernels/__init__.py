"""rnnkit's native kernels, the LLVM builder that they are written in, and the code that compiles and launches them."""
