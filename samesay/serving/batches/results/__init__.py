"""What a job leaves on disk: OUT in each format, the files beside it, and their summary."""
