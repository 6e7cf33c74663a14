"""`MuonAdamW`, its parameter groups and its schedules."""
