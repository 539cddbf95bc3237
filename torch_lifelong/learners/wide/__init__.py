"""The bank of representations that ``Auto`` uses for a network's features and for wide tables."""
