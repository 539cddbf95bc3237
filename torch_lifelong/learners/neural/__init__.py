"""What the learners that train networks share: the optimiser, a ridge head and work on ranks."""
