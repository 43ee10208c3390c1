"""Options, records and errors: the words that every other part shares."""
