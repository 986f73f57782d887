"""One reader a public format, into one model of documents and events."""
