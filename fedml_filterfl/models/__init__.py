"""Networks. Each is a function of the image shape, the number of classes and the settings."""
