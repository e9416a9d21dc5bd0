"""`python -m worker batch`: regenerates conversations with a model."""
