"""The engine that samples on vLLM servers, with their placement, hosting and weight sync."""
