"""Small autograd tools that work on any torch code, with or without a sweep."""
