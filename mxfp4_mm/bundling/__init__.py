"""Making the one file that the leaderboard takes, and holding it to the server's rules."""
