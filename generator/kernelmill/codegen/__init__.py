"""From programs to files. The only user of Jinja."""
