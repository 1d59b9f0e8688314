"""Coverage-guided fuzzing of the formats that the product reads. Checksums are repaired after each mutation."""
