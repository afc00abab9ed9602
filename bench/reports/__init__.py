"""Public bug reports retold as small programs, and a scoreboard of the findings for them."""
