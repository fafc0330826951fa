"""The public calls and their result types."""
