"""Model families: the prompt template, image preprocessing and module paths of each supported architecture."""
