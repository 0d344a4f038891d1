"""One reader a format. Each takes an `InputFile` and yields examples."""
