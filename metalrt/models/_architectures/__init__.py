"""Forward passes, on public ops alone. They know nothing of files."""
