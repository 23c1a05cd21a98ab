"""The exact mixed model, for cohorts of large families and those in which everyone is related."""
