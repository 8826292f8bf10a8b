"""The local databases that make listing and searching quick, and what goes into them."""
