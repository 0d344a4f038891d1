"""One module for each format, which reads and writes it. Others call `importing` and `exporting`."""

FORMATS = ("bundle", "stablehlo", "savedmodel", "huggingface", "peft", "gguf")
QUANTIZATIONS = ("f32", "f16", "q8_0", "q4_0")
DEFAULT_QUANTIZATION = "q8_0"
