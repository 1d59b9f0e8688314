"""From a file of prompts to what the model is asked."""
