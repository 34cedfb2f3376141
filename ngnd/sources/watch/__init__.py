"""The files for `watch`: which have arrived, and which are ready for their run."""
