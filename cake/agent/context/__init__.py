"""What the model is shown: prompts, skills and the conversation, within its window."""
