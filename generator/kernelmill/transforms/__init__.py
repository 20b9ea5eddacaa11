"""The passes that lower a graph to a program."""
