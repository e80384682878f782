"""The kernel launcher, its dialects and self-tests, and GEMM and reduction plans."""
