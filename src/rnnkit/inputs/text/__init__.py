"""Text: tokenizers, hashed features, vocabularies and pretrained vectors."""
