"""What a job will need and cost, found without loading its weights."""
