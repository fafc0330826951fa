"""Training a user's model on batches of rows."""
