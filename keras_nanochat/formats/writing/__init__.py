"""Writers that lose no file on failure, and replace no file of another program."""
