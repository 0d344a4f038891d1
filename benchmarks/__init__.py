"""Speed, memory and quality, measured against peers. `python -m benchmarks` runs them all."""
