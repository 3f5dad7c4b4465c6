"""Programs that the user has cake run at fixed events."""
