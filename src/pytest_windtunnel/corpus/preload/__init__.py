"""Import the libraries that several files use once, in the template, so that no other file can tell."""
