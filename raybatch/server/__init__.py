"""`raybatch serve`: one loaded model for OpenAI batches and live requests."""
