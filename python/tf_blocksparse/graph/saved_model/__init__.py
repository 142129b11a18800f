"""The `optimize` command, which edits a SavedModel without tracing it again.

`command.py` is the entry point. `edit.py` writes the new folder, and has each meta graph rewritten
by `functions.py` for TensorFlow 2 or by `top_level.py` for TensorFlow 1. `check.py` then runs the
new folder beside the source, on the user's examples or on made-up inputs.
"""
