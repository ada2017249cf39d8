"""What a user asks for: a workflow's text, its schema, its files and its grid of cells."""
