"""One file for each export format."""

FORMATS = ("bundle", "stablehlo", "savedmodel", "huggingface", "peft")
