"""One module a command, named after it, with a `command`. They import the rest only when they run."""
