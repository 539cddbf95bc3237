"""ELLA on wide features, where a task has too few rows to fit its code or choose its priors."""
