"""What the Dag processor does with a folder, step by step."""
