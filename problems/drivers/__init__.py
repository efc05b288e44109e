"""One module for each benchdnn driver."""
