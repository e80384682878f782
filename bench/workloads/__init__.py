"""The ops and shapes that the benchmarks run."""
