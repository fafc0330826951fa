"""The container of the saved format, its shared fields and its migrations."""
