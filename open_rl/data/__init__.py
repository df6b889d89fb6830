"""Files and data sets, turned into tokenised prompts."""
