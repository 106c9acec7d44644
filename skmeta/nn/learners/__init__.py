"""Base learners: rules that turn shared weights and a support into one task's weights."""
