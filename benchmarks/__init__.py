"""Our operations beside their fastest peers. Run with `make bench`."""
