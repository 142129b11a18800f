"""The ops' Python wrappers and gradients. Private: `tf_blocksparse` exports the public names."""
