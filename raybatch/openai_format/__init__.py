"""OpenAI's requests and replies, for batch files and for the server."""
