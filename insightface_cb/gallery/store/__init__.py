"""Where a gallery is kept: an SQLite database, in a folder or in memory."""
