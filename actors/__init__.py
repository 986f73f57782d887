"""The Ray side: thin shells over the library, and the driver that streams groups between them."""
