"""What can be told from source code and templates without running them."""
