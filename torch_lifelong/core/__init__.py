"""Tasks, and what every learner is made of. Tensors only: no tables."""
