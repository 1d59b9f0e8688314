"""What any part may need from the process that it runs in. Nothing here knows of runs, PostgreSQL or stores."""
