"""The callbacks that change which blocks a model has while it trains."""
