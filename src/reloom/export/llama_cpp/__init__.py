"""What llama.cpp and Ollama need to know about a model. `export/gguf.py` writes it."""
