"""The encoder and decoder of each result type in the saved format."""
