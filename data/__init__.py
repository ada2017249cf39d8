"""Small inputs made for this project."""
