"""Search: an index of passages on LanceDB, the model that fills it, and reranking."""
