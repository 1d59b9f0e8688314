"""Where the tokens are: the payload format, packs and the stores."""
