"""The HTTP server: an OpenAI-compatible API and a web chat. It needs the `serve` extra."""
