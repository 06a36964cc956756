"""`oversub top`: a view of this user's jobs, from the status page that each process publishes."""
