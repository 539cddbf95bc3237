"""What a run shows: text for the terminal, plots and one HTML page."""
