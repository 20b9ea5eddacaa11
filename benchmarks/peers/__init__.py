"""The peer libraries, each in its fastest configuration and imported only when selected."""
