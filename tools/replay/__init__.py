"""Records what the generator produces for a fixed corpus, to compare two commits."""
