"""One file for each export format."""

FORMATS = ("bundle", "stablehlo", "savedmodel", "huggingface", "peft", "gguf")
QUANTIZATIONS = ("f32", "f16", "q8_0", "q4_0")
DEFAULT_QUANTIZATION = "q8_0"
