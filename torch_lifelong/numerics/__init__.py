"""Pure tensor functions and the small immutable values that they pass around."""
