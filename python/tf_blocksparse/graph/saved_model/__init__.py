"""The `optimize` command, which edits a SavedModel without tracing it again."""
