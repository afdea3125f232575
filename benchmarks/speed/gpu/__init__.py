"""Everything that is worth knowing about a new card, in one run."""
