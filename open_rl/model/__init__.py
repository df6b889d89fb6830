"""Hugging Face models as OLMo-core transformers that read prefix trees."""
