"""Pure: a trace and its verdict in words and figures, as every command and the API give them."""
