"""Labels the tokens of chats, by what their template shows of its messages."""
