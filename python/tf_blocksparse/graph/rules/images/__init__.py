"""The rules for convolutional networks. An image is `[batch, *sizes, channels]`."""
