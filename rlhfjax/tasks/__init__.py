"""What a policy is asked, and who answers it: prompts, tools, environments, and the scores of it all."""
