"""GGUF, llama.cpp's format, shown to the rest of samesay as an ordinary checkpoint. docs/gguf.md describes it."""
