"""`run.sh play`: the server, a player's episode, and the page."""
