"""OpenAI's request and response bodies, as prompts, settings and replies. Nothing here knows of a transport."""
