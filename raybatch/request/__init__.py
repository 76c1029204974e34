"""What a request may hold, each thing in one spelling: prompts, messages, images, sampling, constraints and tools."""
