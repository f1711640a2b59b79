"""The ops. Each runs where its arrays live, and returns the kind of its first argument."""
