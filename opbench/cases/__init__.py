"""Case files in and out: parsing with line numbers, validation, expansion and selection."""
