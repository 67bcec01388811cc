"""fpmix beside its peers. Run `make bench`."""
