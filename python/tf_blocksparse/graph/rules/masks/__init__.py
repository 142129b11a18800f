"""Takes attention's masks apart, so that what follows from positions is never built."""
