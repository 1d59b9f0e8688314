"""What a training job calls."""
