"""Benchmarks of this package beside a floor and its peers. `make bench` runs them all."""
