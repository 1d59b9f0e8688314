"""Commands that look after the database and what it keeps."""
