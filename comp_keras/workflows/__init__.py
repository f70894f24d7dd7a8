"""What the commands do, with plain arguments: the package's parts put together for one job."""
