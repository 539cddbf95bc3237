"""The default learner: an ensemble of mixed models and boosted trees, with a head for each task."""
