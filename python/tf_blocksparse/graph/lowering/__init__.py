"""The last step, which packs weights and chooses the ops that run on the target."""
