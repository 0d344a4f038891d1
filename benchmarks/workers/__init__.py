"""One side of a comparison, in a process of its own. Each prints one JSON object."""
