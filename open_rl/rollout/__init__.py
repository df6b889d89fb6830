"""From prompts to what is trained on: episodes are sampled, scored and given advantages on the first rank."""
