"""What a learner keeps: records of tensors, by task, in memory or in a store."""
