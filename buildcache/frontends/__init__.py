"""One recipe for each kind of thing that is cached, and the file trees that they share."""
