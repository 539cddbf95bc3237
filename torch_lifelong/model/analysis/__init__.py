"""Questions about a trained model: its errors, its reasons, and what to label next."""
