"""What Responses and Messages share: one turn of a chat, whose answer is a list of blocks."""
