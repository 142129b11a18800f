"""Times and scores whole pretrained models."""
