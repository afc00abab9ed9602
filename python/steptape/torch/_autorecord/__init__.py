"""Records a script that `steptape record` runs, and that knows nothing of Steptape."""
