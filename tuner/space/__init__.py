"""Search spaces: what the user asks for, and the candidates that follow."""
