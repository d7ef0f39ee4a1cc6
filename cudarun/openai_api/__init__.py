"""OpenAI's requests and replies, for the server and for batch files. Most of it needs pydantic."""
